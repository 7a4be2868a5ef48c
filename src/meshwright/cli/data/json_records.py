"""Reads JSON Lines and JSON arrays a record at a time.

The reader of `datasets` cannot serve. It holds a whole array in memory, turns strings that look
like dates into timestamps, and counts rows from the start of a block, not of the file.
"""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any, TextIO

from meshwright import limits
from meshwright.cli.data.text import blocks, require_text
from meshwright.errors import MeshwrightError

_FORM = 'JSON Lines have one whole object a line, such as {"text": "a document"}'


def read_lines(stream: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    """Each record, with where it is."""
    lines = iter(lambda: stream.readline(limits.JSON_BYTES + 1), "")
    for number, line in enumerate(lines, start=1):
        require_text(line, name, number)
        where = f"{name}, line {number}"
        _require_short(line, where)
        # Joined files have a byte-order mark at every seam.
        if line := line.lstrip("\ufeff").strip():
            try:
                record = limits.parse_json(line)
            except ValueError as error:
                reason = getattr(error, "msg", error)
                raise MeshwrightError(f"{where} is not JSON ({reason}); {_FORM}") from error
            yield where, record


def read_array(stream: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    """The same for a file that starts with a bracket."""
    ahead = _Lookahead(blocks(stream, name))
    ahead.skip("[")
    for number in count(1):
        if ahead.skip("]"):
            break
        where = f"{name}, record {number} (line {ahead.line})"
        yield where, ahead.value(where)
        if not ahead.skip(",") and ahead.peek() != "]":
            problem = "a comma or a closing bracket" if ahead.peek() else "anything: it is cut off"
            raise MeshwrightError(f"{where} is not followed by {problem}")
    if ahead.peek():
        raise MeshwrightError(f"{name}, line {ahead.line} goes on after the array's end; {_FORM}")


class _Lookahead:
    """As much of a text as `json` needs to decode its next value."""

    def __init__(self, parts: Iterator[str]) -> None:
        self._parts, self._text, self.line = parts, "", 1

    def peek(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while True:
            self._drop(len(self._text) - len(self._text.lstrip(" \t\n\ufeff")))
            if self._text or not self._double():
                return self._text[:1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._drop(found)
        return found

    def value(self, where: str) -> Any:
        while True:
            try:
                end = json.JSONDecoder().raw_decode(self._text)[1]
                value = limits.parse_json(self._text[:end])
            except (ValueError, RecursionError) as error:
                # Anything else than these is an error wherever the text at hand ends.
                reason, near_end = getattr(error, "msg", str(error)), len(self._text) - 16
                if reason.startswith("Unterminated") or getattr(error, "pos", -1) >= near_end:
                    _require_short(self._text, where)
                    if self._double():
                        continue
                raise MeshwrightError(f"{where} is not JSON ({reason})") from error
            self._drop(end)
            return value

    def _drop(self, length: int) -> None:
        self.line += self._text.count("\n", 0, length)
        self._text = self._text[length:]

    def _double(self) -> bool:
        parts, wanted = [self._text], len(self._text)
        while wanted >= 0 and (part := next(self._parts, "")):
            parts.append(part)
            wanted -= len(part)
        self._text = "".join(parts)
        return len(parts) > 1


def _require_short(text: str, where: str) -> None:
    if len(text) > limits.JSON_BYTES:
        raise MeshwrightError(
            f"{where} is longer than the limit of {limits.JSON_BYTES:,} characters; {_FORM}"
        )
