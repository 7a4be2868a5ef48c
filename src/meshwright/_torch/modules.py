"""What an `nn.Module` holds, and how it is called."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from meshwright._torch.ops import Args, Kwargs


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def own_modules(module: torch.nn.Module) -> Iterable[torch.nn.Module | None]:
    """A module's children. This is quicker than `children()`, but has repeats and None."""
    return module._modules.values()


def registries(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts whose order is that of `parameters()`, `buffers()` and `modules()`."""
    return module._parameters, module._buffers, module._modules


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    """Whether one of a module's own buffers belongs in its state dict."""
    return buffer not in module._non_persistent_buffers_set


def names_ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def without_compile(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` wrapped, or else the module itself."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


@contextlib.contextmanager
def routing_calls(model: torch.nn.Module, route: Callable[..., Any]) -> Iterator[None]:
    """Inside, calls are routed as `route_calls` says."""
    compiled = route_calls(model, route)
    try:
        yield
    finally:
        for module, before in compiled.items():
            module.__dict__["_compiled_call_impl"] = before


def route_calls(model: torch.nn.Module, route: Callable[..., Any]) -> dict[torch.nn.Module, Any]:
    """From now on, calling one of the model's modules calls `route(module, *args, **kwargs)`.

    It takes the place that `module.compile()` uses, which copies of a module leave out. Returns
    what was there.
    """
    modules, compiled = [model], {model: vars(model).get("_compiled_call_impl")}
    for module in modules:
        module.__dict__["_compiled_call_impl"] = functools.partial(route, module)
        for child in module._modules.values():
            if child is not None and child not in compiled:
                compiled[child] = child.__dict__.get("_compiled_call_impl")
                modules.append(child)
    return compiled


@contextlib.contextmanager
def routing_own_calls(module: torch.nn.Module, route: Callable[..., Any]) -> Iterator[None]:
    """Inside, calling the module calls `route(*args, **kwargs)`. Its children are left alone."""
    before = vars(module).get("_compiled_call_impl")
    vars(module)["_compiled_call_impl"] = route
    try:
        yield
    finally:
        vars(module)["_compiled_call_impl"] = before


def forward_hooks(model: torch.nn.Module) -> Iterator[tuple[str, object]]:
    """Each hook that runs around a forward of the model or its modules, with the module's name."""
    hooks = torch.nn.modules.module
    for hook in (*hooks._global_forward_pre_hooks.values(), *hooks._global_forward_hooks.values()):
        yield "every module", hook
    for name, module in model.named_modules():
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            yield name, hook


def modules_in(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Like `modules()`, but several times quicker, since it builds no names."""
    found, seen = [module], {id(module), id(None)}
    for each in found:
        for child in each._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def forwards_and_hooks(modules: Iterable[torch.nn.Module]) -> list[Any]:
    """The code that their calls run, with a method's function in its place."""
    hooks = torch.nn.modules.module
    found = [*hooks._global_forward_pre_hooks.values(), *hooks._global_forward_hooks.values()]
    for module in modules:
        found += module.forward, *module._forward_pre_hooks.values()
        found += module._forward_hooks.values()
    return [getattr(each, "__func__", each) for each in found]


def call_with_hooks(module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
    return module._call_impl(*args, **kwargs)


def has_only_hooks(module: torch.nn.Module, before: object, after: object) -> bool:
    """Whether a call of the module runs no hooks but these two, around its forward."""
    own, hooks = module.__dict__, torch.nn.modules.module
    return (
        [*own["_forward_pre_hooks"].values(), *own["_forward_hooks"].values()] == [before, after]
        and not (own["_backward_hooks"] or own["_backward_pre_hooks"])
        and not (hooks._global_forward_pre_hooks or hooks._global_forward_hooks)
        and not (hooks._global_backward_pre_hooks or hooks._global_backward_hooks)
    )


@contextlib.contextmanager
def without_weak_weights(model: torch.nn.Module) -> Iterator[None]:
    """Inside, recurrent layers hold no weak references to weights, so those can be swapped."""
    layers = [module for module in model.modules() if isinstance(module, torch.nn.RNNBase)]
    for layer in layers:
        layer._flat_weight_refs = []
    try:
        yield
    finally:
        cudnn: Any = torch.backends.cudnn
        enabled, cudnn.enabled = cudnn.enabled, False  # or it moves the weights into one buffer
        for layer in layers:
            layer._init_flat_weights()
        cudnn.enabled = enabled


def prepend_step_post_hook(optimizer: torch.optim.Optimizer, hook: Callable[..., None]) -> Any:
    """Returns its handle."""
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    return handle
