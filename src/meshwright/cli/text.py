"""Reads text or JSON Lines as documents, a bounded piece at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TextIO

from meshwright import limits
from meshwright.cli.data_kind import is_json, is_table
from meshwright.errors import MeshwrightError

PIECE_LENGTH = 1 << 15
DEFAULT_FIELD = "text"

_HEAD_LENGTH = 1 << 20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".xls", ".xlsx", ".ods", ".parquet", ".arrow")
_AS_LINES = 'save it as JSON Lines, one whole object a line, such as {"text": "a document"}'
# Bytes that did not decode arrive as lone surrogates.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")
# The last place where tokenizers start a new token anyway: best, a space between two words.
_CUTS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S(?=\s+\S)", re.DOTALL))


class Piece(NamedTuple):
    text: str
    ends_document: bool


def read_pieces(path: Path, field: str | None = None) -> Iterator[Piece]:
    """A text file is one document; JSON Lines have one a line, under `field`."""
    try:
        with _open(path) as file:
            head, suffix = file.read(_HEAD_LENGTH).replace("\ufeff", ""), path.suffix.lower()
            file.seek(0)
            as_json = suffix in _JSON_SUFFIXES or is_json(head)
            if not as_json and (suffix in _TABLE_SUFFIXES or is_table(head)):
                raise MeshwrightError(
                    f"{path} looks like a table, whose columns would be learnt as text; {_AS_LINES}"
                )
            if as_json or field:
                for document in _json_documents(file, path, field or DEFAULT_FIELD):
                    yield from _cut([document])
            else:
                yield from _cut(_text_blocks(file, path), trim=True)
    except UnicodeError as error:
        raise MeshwrightError(f"{path} starts as UTF-16 but is damaged") from error
    except OSError as error:
        raise MeshwrightError(f"cannot read {path}: {error.strerror}") from error


def _open(path: Path) -> TextIO:
    with path.open("rb") as file:
        # Three bytes hold a byte-order mark, and are too few for a guess, which could be wrong.
        encoding = json.detect_encoding(file.read(3))
    return path.open(encoding=encoding, errors="surrogateescape")


def _text_blocks(file: TextIO, path: Path) -> Iterator[str]:
    line = 1
    while block := file.read(PIECE_LENGTH):
        _require_text(block, path, line)
        line += block.count("\n")
        yield block.replace("\ufeff", "")


def _json_documents(file: TextIO, path: Path, field: str) -> Iterator[str]:
    lines = iter(lambda: file.readline(limits.JSON_BYTES + 1), "")
    for number, line in enumerate(lines, start=1):
        _require_text(line, path, number)
        if len(line) > limits.JSON_BYTES:
            raise MeshwrightError(
                f"{path}, line {number} is longer than the limit of {limits.JSON_BYTES:,} "
                f"characters; {_AS_LINES}"
            )
        # Joined files have a byte-order mark at every seam.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        where = f"{path}, line {number}"
        try:
            record = limits.parse_json(line)
        except ValueError as error:
            reason = getattr(error, "msg", error)
            raise MeshwrightError(f"{where} is not JSON ({reason}); {_AS_LINES}") from error
        if not isinstance(record, dict):
            raise MeshwrightError(f"{where} is not a JSON object; {_AS_LINES}")
        if field not in record:
            raise MeshwrightError(
                f"{where} has no field {field!r}; its fields are {list(record)[:10]}, "
                "and --text-field picks one"
            )
        document = record[field]
        if not isinstance(document, str):
            found = json.dumps(document)[:40]
            raise MeshwrightError(f"{where}: field {field!r} must be a string, not {found}")
        if _NOT_TEXT.search(document.replace("\0", "")):
            raise MeshwrightError(f"{where}: field {field!r} holds half of a surrogate pair")
        if document.strip():
            yield document


def _require_text(block: str, path: Path, first_line: int) -> None:
    if found := _NOT_TEXT.search(block):
        line = first_line + block.count("\n", 0, found.start())
        raise MeshwrightError(
            f"{path}, line {line} is not UTF-8 text (byte 0x{ord(found.group()) & 0xFF:02x}); "
            "unpack the file, or save it as UTF-8"
        )


def _cut(blocks: Iterable[str], trim: bool = False) -> Iterator[Piece]:
    """One document in pieces. `trim` drops the blank lines before it and the space after it."""
    rest, started = "", False
    for block in chain.from_iterable(map(_slices, blocks)):
        rest += block
        if trim and not started:
            rest = _LEADING_BLANK_LINES.sub("", rest)
        if len(rest) > PIECE_LENGTH:
            matches = (match for cut in _CUTS if (match := cut.match(rest)))
            end = next((match.end() for match in matches), len(rest))
            yield Piece(rest[:end], ends_document=False)
            rest, started = rest[end:], True
    rest = rest.rstrip() if trim else rest
    if rest or started:
        yield Piece(rest, ends_document=True)


def _slices(text: str) -> Iterator[str]:
    return (text[start : start + PIECE_LENGTH] for start in range(0, len(text), PIECE_LENGTH))
