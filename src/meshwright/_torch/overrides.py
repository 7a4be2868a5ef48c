"""Mends PyTorch's functions that hand a function mode only some of their arguments."""

import ast
import inspect
import textwrap
from types import CodeType
from typing import Any

import torch

DROPPED_ARGUMENTS: dict[Any, str] = {
    torch.nn.functional.l1_loss: "weight",
    torch.chain_matmul: "out",
    torch.Tensor.dim_order: "ambiguity_check",
}


def hand_on_dropped_arguments() -> None:
    """The functions stay the same objects, since programs import them by name."""
    for function, name in DROPPED_ARGUMENTS.items():
        if inspect.isfunction(function) and "handle_torch_function" in function.__code__.co_names:
            function.__code__ = _handing_on(function.__code__, name)


def _handing_on(code: CodeType, name: str) -> CodeType:
    lines, first = inspect.getsourcelines(code)
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "handle_torch_function":
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
            if name not in map(ast.unparse, given):
                value = ast.Name(name, ast.Load())
                call.keywords.append(ast.keyword(name, value))
    module = compile(ast.fix_missing_locations(tree), code.co_filename, "exec")
    codes = (each for each in module.co_consts if isinstance(each, CodeType))
    return next(each for each in codes if each.co_name == code.co_name)
