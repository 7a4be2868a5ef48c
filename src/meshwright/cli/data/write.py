"""Turns DATA, and the data to evaluate on, into a run's file of tokens."""

import contextlib
import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from meshwright.cli.data.chat_template import ChatTemplate
from meshwright.cli.data.conversations import Conversation
from meshwright.cli.data.examples import read_examples
from meshwright.cli.data.files import DataSource, unpacked
from meshwright.cli.data.isolation import why_not_isolated
from meshwright.cli.data.packing import RowFiller
from meshwright.cli.data.tokens import DTYPE, document_tokens
from meshwright.cli.messages import say
from meshwright.cli.recipe import Recipe
from meshwright.cli.run_folder import RowKind
from meshwright.errors import MeshwrightError


@dataclass
class TokenWriter:
    """The first example decides `row_kind`, unless it is given."""

    tokenizer: Any
    config: Any
    recipe: Recipe
    stops: list[str]
    row_kind: RowKind | None = None

    def write(self, path: Path, data: DataSource, held_out: DataSource | None) -> tuple[int, int]:
        """Returns the count of all tokens, and that of the rows of `held_out`, which come last."""
        length, rows = self.recipe.seq_len, 0
        with path.open("wb") as file:
            count = self._append(file, data, path.parent)
            if held_out:
                count -= count % length
                file.seek(file.truncate(count * DTYPE.itemsize))
                more = self._append(file, held_out, path.parent)
                if not (rows := more // length):
                    raise MeshwrightError(
                        f"{held_out.name} is too short: it has {more} tokens, "
                        f"and one row takes --seq-len {length}"
                    )
                count += more
            file.flush()
            os.fsync(file.fileno())
        return count, rows

    def _append(self, file: BinaryIO, data: DataSource, scratch: Path) -> int:
        count = 0
        with (
            contextlib.closing(unpacked(data.files, scratch)) as files,
            contextlib.closing(
                self._tokens(read_examples(files, self.recipe.text_field), data.name)
            ) as parts,
        ):
            for tokens in parts:
                file.write(tokens.tobytes())
                count += len(tokens)
        return count

    def _tokens(self, examples: Iterator[Any], name: str) -> Generator[np.ndarray, None, None]:
        if (first := next(examples, None)) is None:
            raise MeshwrightError(f"{name} is empty: it holds no text")
        is_chat, examples = isinstance(first, Conversation), chain([first], examples)
        if self.row_kind and is_chat == (self.row_kind == "text"):
            raise MeshwrightError(
                f"{name} holds {'conversations' if is_chat else 'text'}, and DATA does not"
            )
        vocabulary = self.config.get_text_config().vocab_size
        if not is_chat:
            self.row_kind = "text"
            yield from _with_progress(document_tokens(examples, self.tokenizer, vocabulary))
            return
        template = ChatTemplate(self.tokenizer, self.stops)
        self.row_kind = self.row_kind or self._choose_packing()
        length, rows = self.recipe.seq_len, 0
        filler = RowFiller(self.tokenizer, template, vocabulary, length, self.row_kind == "packed")
        for row in _with_progress(filler.rows(examples)):
            rows += 1
            yield row
        if not rows:
            raise MeshwrightError(
                f"{name} has no conversation to learn from: {'; '.join(filler.remarks())}"
            )
        say(
            f"{name}: {filler.kept:,} conversations in {rows:,} rows, which are "
            f"{filler.tokens / (rows * length):.0%} full; "
            f"{filler.learnt:,} of {filler.tokens:,} tokens carry loss"
        )
        if remarks := filler.remarks():
            say(f"{name}: {'; '.join(remarks)}")

    def _choose_packing(self) -> RowKind:
        if (reason := why_not_isolated(self.config)) is None:
            return "packed"
        say(f"each conversation gets a row of its own in this model, since {reason}")
        return "padded"


def _with_progress(parts: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    with tqdm(desc="tokenizing", unit="token", unit_scale=True, delay=2, disable=None) as bar:
        for tokens in parts:
            yield tokens
            bar.update(len(tokens))
