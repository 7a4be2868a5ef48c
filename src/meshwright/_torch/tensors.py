"""Wrapper subclasses, tensors' memory and views, and random generators."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
_unprofiled = threading.local()


def make_guarded_wrapper(*arguments: object) -> Any:
    """Make a wrapper that raises when C++ asks for its address, instead of giving a null one."""
    wrapper = make_wrapper(*arguments)
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def asks_for_address(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "Cannot access data pointer" in str(error)


def restride_wrapper(wrapper: torch.Tensor, like: torch.Tensor) -> None:
    """Change the shape that a wrapper subclass reports, as an in-place view op does."""
    with torch._C._DisableTorchDispatch():
        torch.ops.aten.as_strided_(wrapper, like.shape, like.stride(), like.storage_offset())


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """`swap_tensors`, for a tensor to which a fake mode may still refer weakly."""
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """Hide ops from the profiler. With `record_shapes`, their operands could not be swapped."""
    _unprofiled.depth = getattr(_unprofiled, "depth", 0) + 1
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        _unprofiled.depth -= 1
        torch._C._autograd._enable_record_function(not _unprofiled.depth)


def is_referred_to(tensor: torch.Tensor) -> bool:
    """Whether a graph or a view still holds a tensor, so that it cannot be swapped."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def storage_identity(tensor: torch.Tensor) -> int:
    """A number that a tensor shares with its views, even if their memory is resized."""
    return tensor.untyped_storage()._cdata


def storage_users(tensor: torch.Tensor) -> int:
    """A count that rises by one for each further tensor on this one's memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def may_share_an_array(tensor: torch.Tensor) -> bool:
    """Whether its memory may be a NumPy array's, through which writes are not counted."""
    return tensor.is_cpu and not tensor.untyped_storage().resizable()


def has_other_users(tensor: torch.Tensor) -> bool:
    """Whether a view, or the array that `numpy()` has returned, is on the same memory."""
    return storage_users(tensor) > 2  # the tensor, and the storage object that asks


def is_memory_shared(holder: dict[str, Any], key: str) -> bool:
    """Whether anything but `holder[key]` refers to that tensor, or to its memory.

    It lets go of the tensor to see, since a view's base counts as a user, and then puts it back.
    """
    tensor = holder.pop(key)
    same, storage, dtype = weakref.ref(tensor), tensor.untyped_storage(), tensor.dtype
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    del tensor
    is_shared = torch._C._storage_Use_Count(storage._cdata) > 1
    if (tensor := same()) is None:
        tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)
    holder[key] = tensor
    return is_shared


def has_borrowed_memory(tensor: torch.Tensor) -> bool:
    """Whether its memory is another object's, as after `from_numpy`, and so cannot be shared."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return True
    tensor.data_ptr()  # takes the memory back from the clone, which is gone
    return False


def write_count(tensor: torch.Tensor) -> int:
    """How often a tensor was changed in place. Writes through `.data` do not count."""
    return 0 if tensor.is_inference() else tensor._version


def keeping_write_counts(
    tensors: Iterable[torch.Tensor],
) -> contextlib.AbstractContextManager[None]:
    counted = tuple(tensor for tensor in tensors if not tensor.is_inference())
    return torch.autograd._unsafe_preserve_version_counter(counted)


_stamps: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def write_stamp(tensor: torch.Tensor) -> object:
    """The same object as last time only if PyTorch has not written to the tensor's memory since.

    The memory is marked as copy-on-write. Any write lifts the mark, even one through `.data`, and
    copies nothing, since the lazy clone is gone by then.
    """
    storage = tensor.untyped_storage()
    if storage not in _stamps or not torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
        _stamps[storage] = object()
        with contextlib.suppress(RuntimeError):  # another library's memory stays unmarked
            torch._lazy_clone(tensor)
    return _stamps[storage]


def tensor_identity(tensor: torch.Tensor) -> int:
    """A number for the tensor behind a Python object, which `swap_tensors` exchanges."""
    return tensor._cdata


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_changed_view(tensor: torch.Tensor) -> bool:
    """Whether it is a view that was written to, whose history autograd rebuilds when asked."""
    return tensor._is_view() and tensor._version > 0


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def generator_identity(generator: torch.Generator) -> int:
    """A number for a generator. `id` will not do: the dispatcher makes new Python objects."""
    return generator._cdata  # type: ignore[attr-defined]


def is_default_generator(generator: torch.Generator) -> bool:
    defaults = (torch.default_generator, *torch.cuda.default_generators)
    return generator_identity(generator) in map(generator_identity, defaults)
