"""What each line of a function reaches for, read from its bytecode.

`self.config.sizes["hidden"]` is a chain: a variable and three steps. In `self.pick().weight` the
last step follows a call, so its object is not known beforehand. Such a chain has no root.
"""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Iterator
from enum import Enum
from types import CodeType
from typing import Any, NamedTuple


class Scope(Enum):
    LOCAL = "local"
    CELL = "cell"
    GLOBAL = "global"
    IMPORT = "import"


class Accessor(NamedTuple):
    key: Any
    is_item: bool = False
    is_variable: bool = False
    """The key is what the local variable of this name holds."""


class Chain(NamedTuple):
    scope: Scope | None
    root: str
    steps: tuple[Accessor, ...] = ()
    stores: bool = False
    """Its last place is written, not read."""


ANY = Accessor("*")
"""An attribute whose name is computed."""

_REFLECTION = """
    getattr hasattr setattr delattr vars dir __getattribute__ __getattr__
    __setattr__ __delattr__ __reduce__ __reduce_ex__ __getstate__ format format_map
"""
REFLECTIVE = frozenset(_REFLECTION.split())
"""Names of functions that can reach any attribute of what they are given."""

# Each instruction is spelled as a letter, so that a pattern can match an expression.
_LETTERS = {
    "v": "LOAD_FAST LOAD_DEREF LOAD_CLOSURE LOAD_CLASSDEREF LOAD_GLOBAL LOAD_NAME LOAD_FROM",
    "w": "STORE_FAST STORE_DEREF STORE_GLOBAL STORE_NAME DELETE_DEREF DELETE_GLOBAL",
    "a": "LOAD_ATTR LOAD_METHOD DELETE_ATTR",
    "l": "LOAD_SUPER_ATTR",
    "s": "STORE_ATTR",
    "c": "LOAD_CONST LOAD_SMALL_INT",
    "i": "BINARY_SUBSCR",
    "j": "STORE_SUBSCR",
    "m": "IMPORT_NAME",
    "f": "IMPORT_FROM",
    "k": "MATCH_CLASS",
    "(": "CALL",
    "": "PRECALL PUSH_NULL EXTENDED_ARG NOP NOT_TAKEN",
}
_EXPRESSION = re.compile(
    r"(?P<named>g(?P<holder>va*)(?P<name>[vc])(?P<rest>(va*|c)?)\()"
    r"|(?P<chain>v(a|[vc]i)*(s|[vc]j)?)|(?P<imported>ccm(fw)*)|[gwalsk]"
)


class _Token(NamedTuple):
    letter: str
    value: Any
    line: int
    scope: Scope = Scope.LOCAL


@functools.lru_cache(maxsize=8192)
def chains_by_line(code: CodeType, first_line: int) -> dict[int, list[Chain]]:
    """`first_line` is part of the cache's key."""
    tokens, found = list(_tokens(code)), dict[int, list[Chain]]()
    bound = {(token.line, token.value) for token in tokens if token.letter == "w"}
    for match in _EXPRESSION.finditer("".join(token.letter for token in tokens)):
        line = tokens[match.start()].line
        lines = {token.line for token in tokens[match.start() : match.end()]}
        # The tracer looks at the variables before the line runs.
        stale = {name for at, name in bound if at in lines}
        found.setdefault(line, []).extend(_chains(match, tokens, stale))
    return found


def _tokens(code: CodeType) -> Iterator[_Token]:
    for instruction in dis.get_instructions(code):
        line = (instruction.positions and instruction.positions.lineno) or 0
        if instruction.is_jump_target:  # the value before it may come from either branch
            yield _Token(" ", None, line)
        # From Python 3.13 on, one instruction may load or store two variables.
        pair = re.fullmatch(r"(\w+_FAST\w*?)_((?:LOAD|STORE)_FAST\w*)", instruction.opname)
        parts = zip(pair.groups(), instruction.argval) if pair else None
        for name, value in parts or [(instruction.opname, instruction.argval)]:
            is_subscript = name == "BINARY_OP" and instruction.argrepr == "[]"
            letter = _letter("BINARY_SUBSCR" if is_subscript else name)
            scope = Scope.GLOBAL if re.search("GLOBAL|NAME", name) else Scope.LOCAL
            if letter in ("v", "w") and scope is Scope.LOCAL and value in code.co_freevars:
                scope = Scope.CELL
            if name == "LOAD_GLOBAL" and value in ("getattr", "hasattr", "setattr"):
                letter = "g" if "NULL" in instruction.argrepr else letter  # about to be called
            if letter == "c" and type(value) is str:  # `format` would read these attributes
                for field in re.findall(r"\.(\w+)(?=[\w.]*[}:!])", value) if "{" in value else ():
                    yield from (_Token(" ", None, line), _Token("a", field, line))
            if letter:
                yield _Token(letter, value, line, scope)


@functools.cache
def _letter(opname: str) -> str:
    if opname.startswith("CALL_"):
        return "."
    matches = (key for key, names in _LETTERS.items() if opname.startswith(tuple(names.split())))
    return next(matches, ".")


def _chains(match: re.Match[str], tokens: list[_Token], stale: set[str]) -> Iterator[Chain]:
    def part(group: int | str) -> list[_Token]:
        return tokens[match.start(group) : match.end(group)]

    first, *others = part(0)
    if match["named"]:
        step = _key(part("name")[0], stale) or ANY
        yield from _chain(part("holder"), stale, step, stores=first.value == "setattr")
        for group in ("name", "rest"):
            yield from _chain(part(group), stale) if match[group].startswith("v") else ()
    elif match["chain"]:
        yield from _chain(part(0), stale)
    elif match["imported"]:
        module = "." * (first.value or 0) + others[1].value
        yield Chain(Scope.IMPORT, module)
        for token in others[2::2]:
            yield Chain(Scope.IMPORT, module, (Accessor(token.value),))
        for token in others[3::2]:
            yield from _assignment(token)
    elif first.letter == "w":
        yield from _assignment(first)
    else:
        step = Accessor(first.value) if first.letter in "als" else ANY
        yield Chain(None, "", (step,), stores=first.letter == "s")


def _assignment(token: _Token) -> Iterator[Chain]:
    if token.scope is not Scope.LOCAL:
        yield Chain(token.scope, token.value, stores=True)


def _key(token: _Token, stale: set[str], is_item: bool = False) -> Accessor | None:
    if token.letter == "c":
        return Accessor(token.value, is_item)
    is_known = token.scope is not Scope.GLOBAL and token.value not in stale
    return Accessor(token.value, is_item, is_variable=True) if is_known else None


def _chain(
    tokens: list[_Token], stale: set[str], last: Accessor | None = None, stores: bool = False
) -> Iterator[Chain]:
    root, steps = tokens[0], list[Accessor]()
    for token in tokens[1:]:
        if token.letter in "as":
            steps.append(Accessor(token.value))
        elif token.letter in "vc":
            steps.append(_key(token, stale, is_item=True) or Accessor(ANY.key, is_item=True))
            yield from [Chain(token.scope, token.value)] * (token.letter == "v")
    steps += [last] if last else []
    stores = stores or tokens[-1].letter in "sj"
    yield Chain(root.scope, root.value, tuple(steps), stores)
    if root.value in stale:
        yield Chain(None, "", tuple(steps), stores)
