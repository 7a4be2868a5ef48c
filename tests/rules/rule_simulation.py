"""Runs an op as its rule says, in one process, by running each rank's kernel in turn."""

import torch

from layout.layout_samples import join, take_apart
from meshwright._torch import is_composite, run_composite
from meshwright.layout.layout import Layout
from meshwright.layout.reshard import plan_reshard
from meshwright.rules.call import OpCall, Operand, Result, leaves, map_leaves, overriding
from meshwright.rules.kernels import kernel_for
from meshwright.rules.solver import decide
from meshwright.rules.table import rule_for


class Laid(torch.Tensor):
    """A whole value that pretends to lie on a grid."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, value, layout, simulation, is_weight=False):
        tensor = torch.Tensor._make_wrapper_subclass(cls, value.shape, dtype=value.dtype)
        tensor.value, tensor.laid, tensor.simulation = value.contiguous(), layout, simulation
        tensor.is_weight = is_weight
        return tensor

    def __repr__(self):
        return repr(self.laid)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if rule_for(op) is None and is_composite(op):
            return run_composite(op, *args, **kwargs or {})
        return next(leaves(Laid, args, kwargs or {})).simulation.run(op, args, kwargs or {})


def listed(returned):
    return list(returned) if isinstance(returned, list | tuple) else [returned]


class Simulation:
    def __init__(self, grid, backward=False):
        self.grid, self.backward = grid, backward
        self.decisions, self.steps = [], []

    def lay(self, value, layout=None, is_weight=False):
        if isinstance(layout, dict):
            layout = Layout.resolve(self.grid, value.shape, layout)
        return Laid(value, layout or Layout.replicated(self.grid, value.shape), self, is_weight)

    def run(self, op, args, kwargs, wanted=()):
        args, kwargs = map_leaves(
            torch.Tensor, lambda t: t if isinstance(t, Laid) else self.lay(t), args, kwargs
        )
        plain_args, plain_kwargs = map_leaves(Laid, lambda t: t.value.clone(), args, kwargs)
        whole = op(*plain_args, **plain_kwargs)
        results = [t if t is None else Result(tuple(t.shape), t.dtype) for t in listed(whole)]
        describe = lambda t: Operand(t.laid, t.dtype, t.is_weight)
        call = OpCall(op, *map_leaves(Laid, describe, args, kwargs), results)
        decision = decide(call, self.grid, wanted, backward=self.backward)
        self.decisions.append(decision)
        operands = list(zip(leaves(Laid, args, kwargs), decision.operands, strict=True))
        self.steps += [step for t, layout in operands for step in plan_reshard(t.laid, layout)]

        def replaced(values):
            values = iter(values)
            return map_leaves(Laid, lambda _: next(values), args, kwargs)

        if decision.decomposes:
            moved, options = replaced(self.lay(t.value, layout) for t, layout in operands)
            return decision.signature.decomposition(*moved, **options)
        shards = [take_apart(t.value, layout, seed) for seed, (t, layout) in enumerate(operands)]
        made = {}
        for rank in self.grid.ranks:
            kernel = kernel_for(decision, self.grid.coordinate(rank), torch.device("cpu"))
            local, options = overriding(op, *replaced(s[rank] for s in shards), kernel.changes)
            made[rank] = listed((kernel.function or op)(*local, **options))
        joined = []
        for index, (value, layout) in enumerate(zip(listed(whole), decision.results, strict=True)):
            if value is not None and index not in decision.signature.private:
                parts = {rank: made[rank][index] for rank in made}
                if "empty" in op.name():
                    parts = {rank: part.zero_() for rank, part in parts.items()}
                value = join(parts, layout)
            joined.append(None if value is None else self.lay(value, layout))
        return joined if isinstance(whole, list | tuple) else joined[0]
