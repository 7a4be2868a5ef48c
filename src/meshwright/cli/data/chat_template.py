"""Renders a conversation with the model's chat template, and finds the assistant's turns in it.

Rendering the first turns alone does not tell where they lie: some templates write a turn in one
way while it is the last, and in another later. Few have generation markers, and those differ in
what they cover. So the whole conversation is rendered once more, with a mark at the end of each
message, and a turn runs from the assistant's header to its end-of-turn token.
"""

import os
import re
from collections.abc import Iterable
from typing import Any

from meshwright.cli.data.conversations import Conversation
from meshwright.cli.data.text import require_whole_characters
from meshwright.errors import MeshwrightError, first_line

TextSpan = tuple[int, int]

# Letters and digits pass through every filter of a template, even `tojson`.
_MARK = "Zq7mesh{}wright9qZ"
_MARKS = re.compile(_MARK.format(r"(\d+)"))


class ChatTemplate:
    """`stops` are the tokens that end generation. Some end only a turn that calls tools."""

    def __init__(self, tokenizer: Any, stops: Iterable[str] = ()) -> None:
        self._tokenizer, model = tokenizer, tokenizer.name_or_path
        if not getattr(tokenizer, "chat_template", None):
            raise MeshwrightError(
                f"the data holds conversations, and {model} has no chat template; train its "
                "instruct version, or a copy of its folder with a chat_template.jinja"
            )
        if not tokenizer.is_fast:
            raise MeshwrightError(f"conversations need a tokenizer.json, and {model} has none")
        asked, prompted = self._probe(1)[1], self._probe(1, prompt=True)[1]
        _, before_last, _ = self._probe(2)
        _, before_earlier, after_earlier, _, after_last = self._probe(4)
        opening = _common_start([prompted, before_last, before_earlier])
        header = opening[len(_common_start([opening, asked])) :]
        header = header if header.strip() else opening
        added = _any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        # Its end may be an empty thought, which a turn with a thought of its own does not have.
        shorter = [header[: found.start()] for found in added.finditer(header)]
        self._headers = [header, *filter(str.strip, reversed(shorter))]
        # What the generation prompt has beyond the header, such as the start of a thought.
        self._prompted = prompted[len(opening) :]

        earlier, last = (added.search(text) for text in (after_earlier, after_last))
        plain = "" if last else _common_start([after_earlier, after_last])
        closings = [found[0] for found in (earlier, last) if found]
        self._stop, self._closing = _any_of(stops), _any_of([*closings, plain.strip() or plain])
        # A model that never sees its last turn end would not learn to stop.
        is_open = not after_last.strip()
        self._appended = (closings[0] if closings else tokenizer.eos_token or "") if is_open else ""

    def render(self, chat: Conversation) -> tuple[str, list[TextSpan]]:
        """The text, and where in it the turns to learn are."""
        text = self._render(chat, ())
        require_whole_characters(text, chat.where)
        ends = self._ends(chat, text)
        spans, cursor = [], 0
        for index, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                span = self._turn(text, chat, index, ends, cursor)
                if index in chat.learnt:
                    spans.append(
                        _checked(span, text, message, f"{chat.where}, message {index + 1}")
                    )
                cursor = span[1] if span else cursor
        if self._appended and len(chat.messages) - 1 in chat.learnt:
            text += "" if text.endswith(self._appended) else self._appended
            spans[-1] = spans[-1][0], len(text)
        return text, spans

    def _turn(
        self, text: str, chat: Conversation, index: int, ends: dict[int, int], cursor: int
    ) -> TextSpan | None:
        message, own = chat.messages[index], ends.get(index)
        before = (end for at, end in ends.items() if at < index and end <= (own or end))
        cursor = max(cursor, max(before, default=0))
        after = (end for at, end in ends.items() if at > index and end > (own or cursor))
        limit = min(after, default=len(text))
        places = ((text.find(header, cursor, own or limit), header) for header in self._headers)
        if (start := next((at + len(header) for at, header in places if at >= 0), -1)) >= 0:
            if text.startswith(self._prompted, start, own or limit):
                start += len(self._prompted)
        elif own is None or (start := text.rfind(message["content"].strip(), cursor, own)) < 0:
            return None
        window = text, own or start, limit
        if closing := self._stop.search(*window) or self._closing.search(*window):
            return start, closing.end()
        return None if own is None or message.get("tool_calls") else (start, own)

    def _ends(self, chat: Conversation, text: str) -> dict[int, int]:
        """By message, where its content ends in `text`. Those that a mark disturbs are left out."""

        def ends_of(marked: list[int]) -> dict[int, int] | None:
            parts = _MARKS.split(self._render(chat, marked))
            ends, length = {}, 0
            for part, index in zip(parts[::2], parts[1::2]):
                ends[int(index)] = length = length + len(part)
            return ends if "".join(parts[::2]) == text else None

        filled = [at for at, message in enumerate(chat.messages) if message["content"].strip()]
        return ends_of(filled) or {k: v for at in filled for k, v in (ends_of([at]) or {}).items()}

    def _probe(self, turns: int, prompt: bool = False) -> list[str]:
        """What the template writes before, between and after the contents of so many messages."""
        roles = ["user", "assistant"] * turns
        messages = [{"role": roles[at], "content": _MARK.format(at)} for at in range(turns)]
        where = f"a plain conversation for {self._tokenizer.name_or_path}"
        parts = _MARKS.split(self._render(Conversation(where, messages, frozenset()), (), prompt))
        if parts[1::2] != list(map(str, range(turns))):
            raise MeshwrightError(f"{where}: the chat template does not write each message once")
        return parts[::2]

    def _render(self, chat: Conversation, marked: Iterable[int], prompt: bool = False) -> str:
        messages = list(chat.messages)
        for index in marked:
            content = messages[index]["content"]
            end = len(content.rstrip())  # Templates trim.
            content = content[:end] + _MARK.format(index) + content[end:]
            messages[index] = messages[index] | {"content": content}
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=chat.tools, tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # a template raises whatever it likes
            raise MeshwrightError(
                f"{chat.where}: the chat template refuses it: {first_line(error)}"
            ) from error


def _checked(span: TextSpan | None, text: str, message: dict[str, Any], where: str) -> TextSpan:
    if span is None:
        raise MeshwrightError(f"{where}: cannot find this turn in what the chat template writes")
    for call in message.get("tool_calls", ()):
        if str(call.get("function", call).get("name", "")) not in text[slice(*span)]:
            raise MeshwrightError(f"{where} calls a tool, which the chat template leaves out")
    return span


def _common_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 - by characters, as wanted


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
