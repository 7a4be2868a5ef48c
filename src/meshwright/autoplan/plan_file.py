"""The stored form of a mesh with its plan."""

from __future__ import annotations

import json
import math
import os

from meshwright import limits
from meshwright.autoplan.json_files import check_keys, read_object
from meshwright.errors import PlanError
from meshwright.layout.mesh import Mesh
from meshwright.layout.roles import ROLES
from meshwright.plan.plan import Plan

FORMAT, VERSION = "meshwright-plan", 1


def plan_text(mesh: Mesh, plan: Plan) -> str:
    fields = {"mesh": mesh.axes, "plan": json.loads(plan.to_json())}
    return json.dumps({"format": FORMAT, "version": VERSION, **fields}, indent=2) + "\n"


def read_plan(path: str | os.PathLike[str]) -> tuple[dict[str, int], Plan]:
    """The mesh's axes, in order, and the plan."""
    fields = read_object(path, FORMAT, VERSION)
    check_keys(fields, ("mesh", "plan"), path)
    for name in ("mesh", "plan"):
        if not isinstance(fields.get(name), dict) or not fields[name]:
            raise PlanError(f'{path} needs a "{name}" object')
    axes, settings = fields["mesh"], fields["plan"]
    check_keys(axes, ROLES, f"the mesh in {path}")
    check_keys(settings, ["version", *vars(Plan())], f"the plan in {path}")
    for name, size in axes.items():
        if type(size) is not int or size < 1:
            raise PlanError(f"in {path}, {name} must be a whole number above 0, not {size!r}")
    if math.prod(axes.values()) > limits.DEVICES:
        raise PlanError(f"the mesh in {path} has more than the limit of {limits.DEVICES:,} ranks")
    try:
        return axes, Plan.from_json(json.dumps({"version": 1, **settings}))
    except PlanError as error:
        raise PlanError(f"{path}: {error}") from error
