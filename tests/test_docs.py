"""The manual's code runs, and its reference names all that is public."""

import os
import re
from pathlib import Path

import pytest
import torch

import meshwright as mw
from compiling import pass_by_pass, shown
from ranks import run_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(page, folder):
    """The blocks of a page go on from each other. Returns the loss after each."""
    os.chdir(folder)
    names, losses = {}, []
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(compile(block, page, "exec"), names)
        losses.append(names["loss"].item())
    return losses


@pytest.mark.parametrize("page", ["README.md", "docs/training.md", "docs/planner.md"])
def test_examples_run_on_two_ranks(page, tmp_path):
    first, second = run_ranks(2, run_examples, page, tmp_path, timeout=300)
    assert first == second
    assert first
    assert all(0 < loss < 6 for loss in first)


def test_the_architectures_graphs_are_what_the_passes_make():
    text, names = (ROOT / "docs/architecture.md").read_text(), {"torch": torch, "mw": mw}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names | {"nn": torch.nn}, names)
    listings = pass_by_pass(
        *(names[name] for name in ("model", "batch", "axes", "plan", "loss_fn"))
    )
    printed = dict(re.findall(r"```text (\w+)\n(.*?)```", text, re.DOTALL))
    printed |= dict.fromkeys(re.findall(r"^\| `([a-z_]+)` \| [A-Z]", text, re.MULTILINE), "")
    assert printed == {name: shown(listings, name) for name in listings}


def test_the_reference_names_every_export():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in mw.__all__ if not re.search(rf"`{name}[`(]", reference)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
