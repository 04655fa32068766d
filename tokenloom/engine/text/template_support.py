"""Finds out what a chat template can show, by rendering small trial chats."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count
from typing import Any

from tokenloom.engine.errors import RequestError

Turn = dict[str, Any]
Tool = dict[str, Any]
Render = Callable[[Sequence[Turn], Sequence[Tool] | None], str]  # may raise a RequestError
NO_PARAMETERS = {"type": "object", "properties": {}}
_TRACER = re.compile(r"tracer\d+x")


class TemplateSupport:
    """What one chat template can show. Each answer is found when it is first needed.

    A trial chat is written as letters: system, user, assistant, empty assistant, call and result.
    Each text in it is a unique tracer, which must come out in the prompt.
    """

    def __init__(self, render: Render) -> None:
        self._render = render

    @cached_property
    def sample(self) -> str:
        """What the template makes of a chat with a tool and a call, to detect its formats by."""
        chat = self._trial_chat("uc")
        tools = [_trial_tool(description="", parameters=NO_PARAMETERS)]
        return self._text(chat, tools) or self._text(with_text_arguments(chat), tools) or ""

    @cached_property
    def sample_turns(self) -> str:
        """What the template makes of plain turns of each role."""
        return "".join(self._text(self._trial_chat(chat), None) or "" for chat in ("su", "uau"))

    @cached_property
    def sample_result(self) -> str:
        """What the template makes of a call and its result."""
        return self._text(self._with_arguments(self._trial_chat("ucr")), None) or ""

    @cached_property
    def needs_tool_list(self) -> bool:
        """Whether `tools` must be a list even if it is empty."""
        chat = self._trial_chat("u")
        return self._try(chat, None) is None and self._try(chat, []) is not None

    @cached_property
    def tools(self) -> bool:
        tool = _trial_tool(description="tracer0x", parameters=NO_PARAMETERS)
        return "tracer0x" in (self._text(self._trial_chat("u"), [tool]) or "")

    @cached_property
    def bare_tools(self) -> bool:
        """Whether a function may lack its description and its parameters."""
        return self._text(self._trial_chat("u"), [_trial_tool()]) is not None

    @cached_property
    def needs_text_arguments(self) -> bool:
        """Whether a call's arguments must be JSON text, as in DeepSeek's templates."""
        chat = self._trial_chat("uc")
        return not self._shows(chat) and self._shows(with_text_arguments(chat))

    @cached_property
    def calls(self) -> bool:
        return self._takes("uc")

    @cached_property
    def parallel_calls(self) -> bool:
        first, *calls, one, other = self._trial_chat("uccrr")
        both = calls[0] | {"tool_calls": calls[0]["tool_calls"] + calls[1]["tool_calls"]}
        return self._shows(self._with_arguments([first, both, one, other]))

    @cached_property
    def text_before_calls(self) -> bool:
        """Whether a turn may have text besides reasoning and calls, and shows it in its place."""
        question, call, result = self._trial_chat("ucr")
        reasoning = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "Hm.")
        chat = [question, call | reasoning | {"content": "tracer99x"}, result]
        text = self._text(self._with_arguments(chat), None) or ""
        return result["content"] in text.partition("tracer99x")[2]

    @cached_property
    def results(self) -> bool:
        return self._takes("ucr")

    @cached_property
    def lone_results(self) -> bool:
        """Whether it shows a tool's result that follows no call."""
        *chat, result = self._trial_chat("uar")
        return self._shows([*chat, result | {"tool_call_id": "call_1"}]) or self._refuses_all

    @cached_property
    def user_after_results(self) -> bool:
        return self._takes("ucru")

    @cached_property
    def system(self) -> bool:
        return self._takes("su")

    @cached_property
    def system_after_results(self) -> bool:
        """Whether it still shows the system turn when the chat ends on a tool's result."""
        return self._takes("sucr")

    @cached_property
    def system_after_replies(self) -> bool:
        """Whether it still shows the system turn when the chat ends on the assistant's turn."""
        return self._takes("sua")

    @cached_property
    def lone_system(self) -> bool:
        """Whether it shows the system turn of a chat in which no user speaks."""
        return self._takes("s")

    @cached_property
    def several_systems(self) -> bool:
        return self._takes("ssu")

    @cached_property
    def later_systems(self) -> bool:
        return self._takes("suasu")

    @cached_property
    def repeated_roles(self) -> bool:
        return self._takes("uuaau")

    @cached_property
    def assistant_first(self) -> bool:
        return self._takes("au")

    @cached_property
    def empty_replies(self) -> bool:
        return self._takes("ueu")

    @cached_property
    def _refuses_all(self) -> bool:
        """Whether it refuses even the plainest chat, so that trials can tell nothing about it."""
        return self._text(self._trial_chat("u"), None) is None

    def _takes(self, letters: str) -> bool:
        chat = self._trial_chat(letters)
        return (
            self._shows(self._with_arguments(chat) if "c" in letters else chat) or self._refuses_all
        )

    def _with_arguments(self, chat: list[Turn]) -> list[Turn]:
        return with_text_arguments(chat) if self.needs_text_arguments else chat

    def _shows(self, chat: list[Turn]) -> bool:
        text = self._text(chat, None)
        return text is not None and all(one in text for one in _TRACER.findall(repr(chat)))

    def _text(self, chat: list[Turn], tools: list[Tool] | None) -> str | None:
        return self._try(chat, tools or ([] if self.needs_tool_list else None))

    def _try(self, chat: list[Turn], tools: list[Tool] | None) -> str | None:
        try:
            return self._render(chat, tools)
        except RequestError:
            return None

    @staticmethod
    def _trial_chat(letters: str) -> list[Turn]:
        roles, chat = {"s": "system", "u": "user", "r": "tool"}, []
        call_ids, result_ids = ((f"{number:09}" for number in count()) for _ in range(2))
        for at, letter in enumerate(letters, 1):
            tracer = f"tracer{at}x"
            turn: Turn = {"role": roles.get(letter, "assistant"), "content": ""}
            if letter == "c":
                function = {"name": "f", "arguments": {"a": tracer}}
                turn["tool_calls"] = [
                    {"id": next(call_ids), "type": "function", "function": function}
                ]
            elif letter != "e":
                turn["content"] = tracer
            chat.append(turn | {"tool_call_id": next(result_ids)} if letter == "r" else turn)
        return chat


def _trial_tool(**function: Any) -> Tool:
    return {"type": "function", "function": {"name": "f", **function}}


def with_function(tool_or_call: dict[str, Any], **values: Any) -> dict[str, Any]:
    """Copy a tool or a call, with some entries of its `function` replaced."""
    return tool_or_call | {"function": tool_or_call["function"] | values}


def with_text_arguments(chat: list[Turn]) -> list[Turn]:
    """Copy a chat, with each call's arguments as JSON text."""

    def as_text(call: Turn) -> Turn:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return with_function(call, arguments=text)

    return [
        turn | {"tool_calls": [*map(as_text, turn["tool_calls"])]} if "tool_calls" in turn else turn
        for turn in chat
    ]
