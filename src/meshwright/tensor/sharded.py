"""`ShardedTensor`: a tensor with the global shape, of which this rank holds a shard.

This file has the class and its resharding. Its ops are in `dispatch.py`, and the hook on a leaf's
gradient is in `gradient_layout.py`. A *plain* tensor is an ordinary `torch.Tensor`, which is taken
to have the same values on every rank.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from meshwright import _torch
from meshwright.comm import world
from meshwright.comm.reshard import reshard_local
from meshwright.errors import LayoutError, MeshwrightError
from meshwright.layout.drawing import draw
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import Grid, Mesh
from meshwright.layout.placement import Partial, Requests
from meshwright.rules.call import Operand
from meshwright.tensor import dtensor, order, replicated
from meshwright.tensor.address import OpaqueAddress, refuse_address
from meshwright.tensor.memory import Memory, ViewOp
from meshwright.tensor.outside import MADE_PLAIN
from meshwright.tensor.repetition import Causes
from meshwright.tensor.spec import Spec, everywhere


class ShardedTensor(Tensor):
    """A tensor with the global shape, of which each rank holds a shard.

    `shard`, `from_local` and `parallelize` make them. Every rank of the mesh must run each op.
    """

    _spec: Spec
    _memory: Memory

    # Only some tensors have these.
    _tag: int
    """A digest of how it was computed: see `order.py`."""
    _joined: tuple[int, int] | None
    """For a result of `cat` or `stack`: the dim, and a tag that ignores the inputs' order."""
    _causes: Causes
    """In a first pass, the ops that have made it replicated: see `repetition.py`."""
    _view_ops: tuple[ViewOp, ...]
    """For a view of a weight that ZeRO shards: the ops that made it from the weight."""
    _overlaps: bool
    """For a parameter: whether its memory overlaps another tensor's."""
    _offloads: tuple[str, ...]
    """For a parameter: its plan's `offload`."""
    _is_param: bool
    """What makes `isinstance` take it for an `nn.Parameter`."""
    _last_hook: Any
    """For a leaf: the handle of its `GradientLayout`."""
    _original: Tensor
    _first_node: _torch.AutogradNode | None
    """These two are an input's: see `model/input_shards.py`."""
    _host: Any
    """For a tensor that has been offloaded: its `HostShard`."""

    __torch_function__ = _torch.no_torch_function  # type: ignore[assignment]

    def __new__(cls, local: Tensor, spec: Spec, memory: Memory | None = None) -> ShardedTensor:
        return wrap(local, spec, memory)

    @cached_property
    def _local(self) -> Tensor:
        """This rank's shard. This runs only if the tensor is offloaded: see `offload.py`."""
        return self._host.on_demand(self)

    def reshard(self, placements: Requests, mesh: Mesh | None = None) -> ShardedTensor:
        """The same values in another layout. All ranks call it.

        Args:
            placements: A list with a placement for each axis, or `{axis: placement}`. An axis that
                is left out replicates.
            mesh: The mesh to move to. The default is the tensor's own.
        """
        if has_torch_function_unary(self):
            return handle_torch_function(ShardedTensor.reshard, (self,), self, placements, mesh)
        grid = self._spec.layout.grid if mesh is None else Grid.of(mesh, world.world_size())
        moved = relayout(self, Layout.resolve(grid, self.shape, placements))
        if mesh is not None and mesh.device is not None:
            return moved.to(world.local_device(mesh.device))  # type: ignore[return-value]
        return moved

    def full(self) -> Tensor:
        """The plain tensor, on every rank. All ranks call it."""
        if has_torch_function_unary(self):
            return handle_torch_function(ShardedTensor.full, (self,), self)
        return _Full.apply(self)

    def local(self) -> Tensor:
        """This rank's shard, sharing its memory; empty off the mesh. Never communicates."""
        if has_torch_function_unary(self):
            return handle_torch_function(ShardedTensor.local, (self,), self)
        return _Local.apply(self)

    def draw(self) -> str:
        """A picture of which rank holds what, for the terminal. Never communicates."""
        return draw(self._spec.layout)

    def to_dtensor(self) -> Tensor:
        """The same values as torch's DTensor. All ranks call it."""
        layout = dtensor.chunked(layout_of(self))
        return dtensor.assemble(relayout(self, layout).local(), layout)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        layout = self._spec.layout
        return (
            f"ShardedTensor(shape={list(layout.shape)}, dtype={self.dtype}, {layout}, "
            f"{layout.grid}, local shape={list(self._local.shape)})"
        )

    def __format__(self, specification: str) -> str:
        return (
            format(self.item(), specification)
            if not self.ndim
            else format(repr(self), specification)
        )

    def __float__(self) -> float:
        with _torch.with_python_dispatch():
            return super().__float__()

    def __index__(self) -> int:
        with _torch.with_python_dispatch():
            return super().__index__()

    def data_ptr(self) -> int | OpaqueAddress:  # type: ignore[override]
        """A kernel outside the dispatcher, such as Triton's, gets only a replicated tensor."""
        if has_torch_function_unary(self):
            return handle_torch_function(ShardedTensor.data_ptr, (self,), self)
        layout, has_same_strides = self._spec.layout, self._local.stride() == self.stride()
        is_replicated = layout.is_replicated and layout.grid.parent is None
        if (
            is_replicated
            and has_same_strides
            and world.rank() in layout.grid
            and not self._memory.watcher
        ):
            self._memory.note_write()
            return self._local.data_ptr()
        if isinstance(self, torch.nn.Parameter):
            return OpaqueAddress((self._memory, self._spec.offset), layout)
        refuse_address(layout)

    # PyTorch's own forms of these three would read the wrapper's null address.
    def apply_(self, function: Callable[[Any], Any]) -> Tensor:
        self.data.copy_(self.full().apply_(function))
        return self

    def share_memory_(self) -> NoReturn:
        refuse_address(self._spec.layout)

    def __dlpack__(self, *args: object, **kwargs: object) -> NoReturn:
        refuse_address(self._spec.layout)

    def tolist(self) -> Any:
        if has_torch_function_unary(self):
            return handle_torch_function(ShardedTensor.tolist, (self,), self)
        return plain(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if has_torch_function_unary(self):
            return handle_torch_function(ShardedTensor.numpy, (self,), self, force=force)
        if self.requires_grad and not force:
            raise MeshwrightError("this tensor requires grad: use tensor.detach().numpy()")
        array = plain(self).numpy(force=force)
        array.flags.writeable = False  # a copy: writes would not reach the shards
        return array

    def __deepcopy__(self, memo: dict[int, object]) -> ShardedTensor:
        with torch.no_grad():
            copied: Any = self.clone()
        if isinstance(self, torch.nn.Parameter):
            copied = torch.nn.Parameter(copied, requires_grad=False)
        copied._tag = order.tag_of(self)
        memo[id(self)] = copied
        return copied.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise MeshwrightError(
            "a ShardedTensor cannot be pickled, since this rank holds only a part of it: use "
            "mw.save, or call mw.full_state_dict(model) or tensor.full() on every rank first"
        )

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        """Take the values, dtype and device, but keep this tensor's layout."""
        if has_torch_function_unary(self):
            return handle_torch_function(vars(ShardedTensor)["data"].__set__, (self,), self, values)
        if values.shape != self.shape:
            raise LayoutError(
                f"cannot give a sharded tensor of shape {list(self.shape)} data of shape "
                f"{list(values.shape)}: resize the model before parallelize"
            )
        old = self._spec.operand
        watcher = self._memory.watcher if old.is_weight else None
        operand = Operand(old.layout, values.dtype, old.is_weight)
        if (
            watcher is None
            and isinstance(values, ShardedTensor)
            and layout_of(values) is old.layout
        ):
            spec = Spec(operand, values.device, values._spec.strides, values._spec.offset)
            local, memory = values._local, values._memory
        else:
            spec = Spec(operand, values.device, values.stride())
            local, memory = spec.conforming(copy_of(values, old.layout)._local), Memory(watcher)
            memory.note_write()
        Tensor.data.__set__(self, wrap(local, spec))  # type: ignore[attr-defined]
        self._local, self._spec, self._memory = local, spec, memory


def _refuse_as_plain_data(target: Tensor, value: Tensor) -> None:
    """Refuse `plain.data = sharded`, after which `plain` has no memory and crashes the process."""
    if isinstance(value, ShardedTensor) and not isinstance(target, ShardedTensor):
        raise MeshwrightError(
            "a sharded tensor cannot become a plain tensor's .data: write "
            "tensor.data.copy_(value), or assign value.full()"
        )


_torch.allow_foreach(ShardedTensor)
_torch.hand_on_dropped_arguments()
_torch.before_data_assignment(_refuse_as_plain_data)


def wrap(local: Tensor, spec: Spec, memory: Memory | None = None) -> ShardedTensor:
    """Make a `ShardedTensor`, without the cost of calling a class."""
    tensor = spec.make_wrapper(ShardedTensor, *spec.wrapper_arguments)
    tensor._local, tensor._spec, tensor._memory = local, spec, memory or Memory()
    return tensor


def users_attributes(tensor: Tensor) -> dict[str, Any]:
    """Those that a shard of the tensor should have too."""
    own = {"_local", *ShardedTensor.__annotations__}
    return {name: item for name, item in vars(tensor).items() if name not in own}


def layout_of(tensor: Tensor) -> Layout:
    assert isinstance(tensor, ShardedTensor)
    return current(tensor)._spec.layout


def current(tensor: ShardedTensor) -> ShardedTensor:
    """The tensor, after its memory's watcher has brought it up to date. May communicate."""
    watcher = tensor._memory.watcher
    return tensor if watcher is None else watcher.read(tensor)


def shard_of(tensor: Tensor, target: Layout, is_activation: bool = False) -> Tensor:
    """This rank's shard of any tensor under `target`, outside autograd. May share memory."""
    if isinstance(tensor, ShardedTensor):
        tensor = current(tensor)
        if order.active:
            order.before_reshard(tensor, tensor._spec.layout, target)
        terms = tensor._spec.terms if is_activation else None
        return reshard_local(tensor._local, tensor._spec.layout, target, terms)
    if world.rank() not in target.grid:
        return tensor.new_empty(target.local_shape(world.rank()))
    return reshard_local(tensor.detach(), Layout.replicated(target.grid, tensor.shape), target)


def copy_of(
    tensor: Tensor,
    target: Layout,
    is_activation: bool = False,
    strides: Sequence[int] | None = None,
) -> ShardedTensor:
    """A tensor with memory of its own under `target`, outside autograd."""
    local = shard_of(tensor, target, is_activation)
    if isinstance(tensor, ShardedTensor):
        spec, original = tensor._spec.fresh(target), tensor._local
    else:
        spec, original = Spec(Operand(target, tensor.dtype), tensor.device), tensor
    if strides is not None:
        spec = Spec(spec.operand, spec.device, strides)
    is_shared = _torch.shares_memory(local, original)
    copy = wrap(spec.empty_local().copy_(local) if is_shared else spec.conforming(local), spec)
    if order.active:
        copy._tag = getattr(tensor, "_tag", None) or order.running_tag()
    return copy


def take_over(tensor: ShardedTensor, moved: ShardedTensor) -> None:
    """Give `tensor` the layout and memory of its resharded copy, for all who hold that object."""
    tensor._local, tensor._spec, tensor._memory = moved._local, moved._spec, moved._memory


def full_of(tensor: Tensor) -> Tensor:
    """The full tensor on every rank of the world, outside autograd."""
    if not isinstance(tensor, ShardedTensor):
        return tensor
    return copy_of(tensor, everywhere(tensor._spec.layout))._local


def plain(tensor: Tensor) -> Tensor:
    """A copy of the full tensor on each rank of the tensor's mesh, outside autograd."""
    if not isinstance(tensor, ShardedTensor):
        return tensor.detach().clone()
    grid = tensor._spec.layout.grid.parent or tensor._spec.layout.grid
    require_member(grid, "reading the values")
    return copy_of(tensor, Layout.replicated(grid, tensor.shape))._local


def require_member(grid: Grid, action: str) -> None:
    if world.rank() not in grid:
        raise MeshwrightError(
            f"{action} needs a tensor on {grid}, which rank {world.rank()} is not part of: "
            "call tensor.full() on every rank first"
        )


def overwrite(tensor: ShardedTensor, local: Tensor, layout: Layout) -> None:
    """Write new values into `tensor`. `local` is this rank's shard of them under `layout`."""
    own = tensor._spec.layout
    if order.active:
        order.before_reshard(tensor, layout, own)
    moved = local if layout is own else reshard_local(local, layout, own)
    if moved is not tensor._local:
        tensor._local.copy_(moved.clone() if _torch.shares_memory(moved, tensor._local) else moved)
    tensor._memory.note_write()


def relayout(tensor: Tensor, target: Layout, keeps_strides: bool = False) -> ShardedTensor:
    """Reshard any tensor, plain or sharded, to `target`, differentiably.

    A gradient is a global value like any other, so it is right in any layout. The autograd
    functions below return it in the layout of the forward value, which is what the ops before them
    will want.
    """
    if isinstance(tensor, ShardedTensor) and layout_of(tensor) is target:
        return tensor
    return _Relayout.apply(tensor, target, keeps_strides)


class _Relayout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, target: Layout, keeps_strides: bool) -> Tensor:
        is_sharded = isinstance(tensor, ShardedTensor)
        ctx.source = layout_of(tensor).reduced() if is_sharded else None
        ctx.target = target
        ctx.set_materialize_grads(False)
        strides = tensor.stride() if keeps_strides else None
        return copy_of(tensor, target, is_activation=True, strides=strides)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:  # type: ignore[override]
        return copy_of(tangent, ctx.target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is not None and ctx.source is not None:
            return relayout(grad, ctx.source), None, None
        return (grad.full() if isinstance(grad, ShardedTensor) else grad), None, None


class _Full(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        ctx.source, ctx.metadata[MADE_PLAIN] = layout_of(tensor).reduced(), True
        return full_of(tensor)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:  # type: ignore[override]
        return full_of(tangent)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        if type(grad) is Tensor:
            replicated.ledger(ctx.source.grid).note("the gradient of a result of full()", grad)
        return relayout(grad, ctx.source)


class _Local(torch.autograd.Function):
    """`tensor.local()`. Ranks that hold the same shard are assumed to do the same with it."""

    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        if tensor._memory.watcher is not None:
            tensor._memory.watcher.peek(tensor)
        ctx.held, ctx.metadata[MADE_PLAIN] = tensor._spec.layout, True
        if tensor._spec.layout.is_partial and tensor._memory.partial_shard is not None:
            return tensor._local.clone()  # a later op may reduce this memory in place
        return tensor._local.detach()

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:  # type: ignore[override]
        return copy_of(tangent, ctx.held)._local

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Autograd cannot see that two results share a gradient's memory, and would keep both.
        return FromLocal.apply(full_of(grad).clone(), ctx.held.reduced())


class FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: Layout) -> Tensor:
        ctx.layout, ctx.shape = layout, local.shape
        spec = Spec(Operand(layout, local.dtype), local.device)
        if world.rank() not in layout.grid:
            return ShardedTensor(spec.empty_local(), spec)
        return ShardedTensor(spec.conforming(local.detach()), spec)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        layout = ctx.layout
        local = relayout(grad, layout.reduced()).local().clone()
        for placement, size in zip(layout.placements, layout.grid.sizes, strict=True):
            if isinstance(placement, Partial) and placement.op in ("max", "min"):
                raise LayoutError(f"the terms of {placement} have no gradient: detach them")
            if placement == Partial("avg"):
                local = local / size
        return (local if world.rank() in layout.grid else local.new_zeros(ctx.shape)), None
