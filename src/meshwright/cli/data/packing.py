"""Tokenizes conversations, and fills rows with whole ones."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from meshwright.cli.data.chat_template import ChatTemplate
from meshwright.cli.data.conversations import Conversation
from meshwright.cli.data.tokens import DTYPE, STARTS, UNLEARNT, groups, require_known

_OPEN_ROWS = 64


@dataclass
class _Tally:
    count: int = 0
    first: str = ""

    def add(self, where: str) -> None:
        self.count, self.first = self.count + 1, self.first or where


@dataclass
class RowFiller:
    """Counts what passes through it."""

    tokenizer: Any
    template: ChatTemplate
    vocabulary: int
    seq_len: int
    shares_rows: bool
    kept: int = 0
    tokens: int = 0
    learnt: int = 0
    longest: int = 0
    cut: _Tally = field(default_factory=_Tally)
    unreached: _Tally = field(default_factory=_Tally)
    unanswered: _Tally = field(default_factory=_Tally)
    unasked: _Tally = field(default_factory=_Tally)

    def rows(self, chats: Iterable[Conversation]) -> Iterator[np.ndarray]:
        """Each goes into the first of the last few rows that has room."""
        rows: list[list[np.ndarray]] = []
        room: list[int] = []
        for tokens in self._encoded(chats):
            fitting = (at for at, free in enumerate(room) if free >= len(tokens))
            if (at := next(fitting, None) if self.shares_rows else None) is None:
                if len(rows) == _OPEN_ROWS:
                    yield _padded(rows.pop(0), room.pop(0))
                at = len(rows)
                rows.append([])
                room.append(self.seq_len)
            rows[at].append(tokens)
            room[at] -= len(tokens)
        yield from map(_padded, rows, room)

    def remarks(self) -> list[str]:
        """What was not learnt in full, or looks like a mistake."""
        limit = f"--seq-len {self.seq_len}"
        causes = {
            f"cut at {limit}": self.cut,
            f"left out, with no reply within {limit}": self.unreached,
            "left out, with no reply to learn": self.unanswered,
            "with an empty message from the user": self.unasked,
        }
        lines = [
            f"{t.count:,} {cause} (first: {t.first})" for cause, t in causes.items() if t.count
        ]
        return lines + [f"the longest has {self.longest:,} tokens"] * (self.longest > self.seq_len)

    def _encoded(self, chats: Iterable[Conversation]) -> Iterator[np.ndarray]:
        for group in groups(self._rendered(chats)):
            encoded = self.tokenizer(
                [text for text, _, _ in group],
                add_special_tokens=False,
                return_offsets_mapping=True,
                verbose=False,
            )
            for (_, spans, where), ids, offsets in zip(
                group, encoded["input_ids"], encoded["offset_mapping"], strict=True
            ):
                require_known(ids, self.vocabulary)
                self.longest = max(self.longest, len(ids))
                starts, ends = np.array(offsets[: self.seq_len]).reshape(-1, 2).T
                learnt = np.zeros(len(starts), bool)
                for start, end in spans:
                    learnt |= (ends > start) & (starts < end)
                learnt[:1] = False  # The conversation before it would have to predict this one.
                if not learnt.any():
                    (self.unreached if len(ids) > self.seq_len else self.unanswered).add(where)
                    continue
                if len(ids) > self.seq_len:
                    self.cut.add(where)
                tokens = np.array(ids[: self.seq_len], DTYPE)
                tokens[~learnt] |= UNLEARNT
                tokens[0] |= STARTS
                self.kept += 1
                self.tokens += len(tokens)
                self.learnt += int(learnt.sum())
                yield tokens

    def _rendered(self, chats: Iterable[Conversation]) -> Iterator[tuple[str, Any, str]]:
        for chat in chats:
            if chat.learnt:
                if any(m["role"] == "user" and not m["content"].strip() for m in chat.messages):
                    self.unasked.add(chat.where)
                yield *self.template.render(chat), chat.where
            else:
                self.unanswered.add(chat.where)


def _padded(conversations: list[np.ndarray], room: int) -> np.ndarray:
    """The padding is one more conversation, with nothing to learn."""
    padding = np.full(room, UNLEARNT, DTYPE)
    padding[:1] |= STARTS
    return np.concatenate([*conversations, padding])
