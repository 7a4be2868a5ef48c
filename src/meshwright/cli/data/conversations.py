"""Brings the usual forms of a conversation into the one that chat templates take."""

import json
from dataclasses import dataclass
from typing import Any

from meshwright import limits
from meshwright.errors import MeshwrightError

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "ipython"), "tool"),
    "human": "user",
}
_SHAREGPT = {"from": "role", "value": "content"}


@dataclass(frozen=True)
class Conversation:
    where: str
    messages: list[dict[str, Any]]
    learnt: frozenset[int]
    """The indices of the messages that carry loss."""
    tools: list[Any] | None = None


def conversation(where: str, parts: list[Any], system: Any, tools: Any) -> Conversation:
    """`parts` are the messages, or a prompt and a completion. The last part's replies count."""
    if len(parts) == 1:
        parts = [[], _parsed(parts[0], f"{where}: the conversation")]
    messages: list[dict[str, Any]] = []
    learnt = set()
    for part, role in zip(parts, ("user", "assistant")):
        if not isinstance(part, str | list):
            name = "prompt" if role == "user" else "completion"
            raise MeshwrightError(
                f"{where}: the {name} must be a string or a list of messages, not {shown(part)}"
            )
        for given in [{"role": role, "content": part}] if isinstance(part, str) else part:
            if len(messages) == limits.MESSAGES:
                raise MeshwrightError(
                    f"{where} has more than the limit of {len(messages):,} messages"
                )
            message = _message(given, f"{where}, message {len(messages) + 1}")
            says_something = message["content"].strip() or message.get("tool_calls")
            # OpenAI's files leave a reply out with a weight of 0.
            if message.pop("weight", 1) and says_something and role == message["role"] != "user":
                learnt.add(len(messages))
            messages.append(message)
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": system}, f"{where}, system"))
        learnt = {index + 1 for index in learnt}
    tools = _parsed(tools or [], f"{where}: tools")
    return Conversation(where, messages, frozenset(learnt), tools or None)


def shown(value: Any) -> str:
    return json.dumps(value, default=str)[:40]


def _parsed(value: Any, what: str, kind: type = list) -> Any:
    """Tables hold lists and objects as JSON text."""
    try:
        found = limits.parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        reason = getattr(error, "msg", error)
        raise MeshwrightError(f"{what} is not JSON ({reason}): {value[:40]!r}") from error
    if not isinstance(found, kind):
        wanted = "a list" if kind is list else "an object"
        raise MeshwrightError(f"{what} must be {wanted}, not {shown(found)}")
    return found


def _message(given: Any, where: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise MeshwrightError(f"{where} must be an object with a role, not {shown(given)}")
    message = {key.strip().lower(): value for key, value in given.items()}
    message = {_SHAREGPT.get(key, key): value for key, value in message.items()}
    if "role" not in message or not message.keys() & {"content", "tool_calls"}:
        raise MeshwrightError(
            f"{where} needs role and content, or from and value; it has {list(given)[:10]}"
        )
    if (role := _ROLES.get(str(message["role"]).strip().lower())) is None:
        raise MeshwrightError(
            f"{where} has the role {shown(message['role'])}; the roles are {', '.join(_ROLES)}"
        )
    message = {key: value for key, value in message.items() if value is not None}
    if message.get("weight", 1) not in (0, 1):
        raise MeshwrightError(f"{where}: weight must be 0 or 1, not {shown(message['weight'])}")
    if calls := _parsed(message.pop("tool_calls", None) or [], f"{where}: tool_calls"):
        message["tool_calls"] = [_tool_call(call, f"{where}: a tool call") for call in calls]
    return message | {"role": role, "content": _content(message.get("content", ""), where)}


def _content(content: Any, where: str) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text", part) if isinstance(part, dict) else part for part in parts]
    for text in texts:
        if not isinstance(text, str):
            raise MeshwrightError(f"{where}: content must be text, not {shown(text)}")
    return "".join(texts)


def _tool_call(call: Any, what: str) -> dict[str, Any]:
    """Templates take the arguments as an object, and OpenAI's files hold them as JSON text."""
    call = _parsed(call, what, dict)
    function = _parsed(call.get("function", call), what, dict)
    function["arguments"] = _parsed(function.get("arguments") or {}, f"{what}'s arguments", dict)
    return call | {"function": function} if "function" in call else function
