"""Rewrites a chat into one that the model's template takes, and shows in full.

Templates refuse or silently drop much of what clients send: a second system turn, several calls at
once, a tool's result. `TemplateSupport` finds out what one template can do by rendering small trial
chats, once. `adapt_chat` then changes only what that template cannot take.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from hashlib import sha256
from itertools import count
from typing import Any

from tokenloom.engine.errors import RequestError
from tokenloom.engine.text.parsing.formats import PROMPTED, CallIds, ReasoningFormat, ToolFormat

Turn = dict[str, Any]
Tool = dict[str, Any]
Render = Callable[[Sequence[Turn], Sequence[Tool] | None], str]  # may raise a RequestError
_NINE_CHARACTERS = re.compile(r"[A-Za-z0-9]{9}")
_TRACER = re.compile(r"tracer\d+x")
_RESULT_START, _RESULT_END = "<tool_response>", "</tool_response>"
_NO_PARAMETERS = {"type": "object", "properties": {}}
_EXAMPLE = {"name": "function_name", "arguments": {"argument_name": "value"}}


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
        tools = [_trial_tool(description="", parameters=_NO_PARAMETERS)]
        return self._text(chat, tools) or self._text(_with_text_arguments(chat), tools) or ""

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
        tool = _trial_tool(description="tracer0x", parameters=_NO_PARAMETERS)
        return "tracer0x" in (self._text(self._trial_chat("u"), [tool]) or "")

    @cached_property
    def bare_tools(self) -> bool:
        """Whether a function may lack its description and its parameters."""
        return self._text(self._trial_chat("u"), [_trial_tool()]) is not None

    @cached_property
    def needs_text_arguments(self) -> bool:
        """Whether a call's arguments must be JSON text, as in DeepSeek's templates."""
        chat = self._trial_chat("uc")
        return not self._shows(chat) and self._shows(_with_text_arguments(chat))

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
        return _with_text_arguments(chat) if self.needs_text_arguments else chat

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


def adapt_chat(
    chat: list[Turn],
    support: TemplateSupport,
    tool_format: ToolFormat,
    reasoning: ReasoningFormat | None,
    write_calls: bool,
) -> list[Turn]:
    """Return the chat as the template can take it. `write_calls` puts calls into its text."""
    if reasoning and (reasoning.history_key or reasoning.in_content):
        chat = [_with_reasoning(turn, reasoning) for turn in chat]
    if any(turn["role"] == "tool" or "tool_calls" in turn for turn in chat):
        write_calls = write_calls or not support.calls
        chat = [
            adapted
            for number, turn, results in _exchanges(chat)
            for adapted in _adapt_exchange(turn, results, number, support, tool_format, write_calls)
        ]
    return _adapt_order(_adapt_system_turns(chat, support), support)


def adapt_tools(tools: list[Tool], support: TemplateSupport) -> list[Tool]:
    """Give each function a description and parameters, if the template needs them."""
    if all(_is_complete(tool["function"]) for tool in tools) or support.bare_tools:
        return tools
    return [
        _with_function(
            tool,
            description=tool["function"].get("description", ""),
            parameters=_NO_PARAMETERS | tool["function"].get("parameters", {}),
        )
        for tool in tools
    ]


def with_tools_written(chat: list[Turn], tools: list[Tool], form: ToolFormat) -> list[Turn]:
    """Put the tools, and how to call one, at the start of the chat's first turn."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = (
        f"You can call these functions:\n{listed}\n\n"
        f"To call one, write the following and wait for its result:\n{_write(form, [_EXAMPLE])}"
    )
    if chat[0]["role"] not in ("system", "user"):
        return [{"role": "user", "content": text}, *chat]
    return [chat[0] | {"content": _joined(text, chat[0]["content"])}, *chat[1:]]


def as_parts(content: Any) -> Any:
    """Return a turn's content as a list of parts."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _with_reasoning(turn: Turn, form: ReasoningFormat) -> Turn:
    """Put a turn's reasoning where the family's templates look for it."""
    if not (reasoning := turn.get("reasoning")):
        return turn
    if form.history_key:
        return turn | {form.history_key: reasoning}
    rest = {key: value for key, value in turn.items() if not key.startswith("reasoning")}
    return rest | {"content": form.opening + reasoning + form.closing + turn["content"]}


def _exchanges(chat: list[Turn]) -> Iterator[tuple[int, Turn | None, list[Turn]]]:
    """Yield each turn with the number of calls before it, and the tools' results that follow it."""
    number, current, results = 0, None, list[Turn]()
    for turn in chat:
        if turn["role"] == "tool":
            results.append(turn)
            continue
        yield number, current, results
        number += len(current.get("tool_calls", ())) if current else 0
        current, results = turn, []
    yield number, current, results


def _adapt_exchange(
    turn: Turn | None,
    results: list[Turn],
    number: int,
    support: TemplateSupport,
    form: ToolFormat,
    write_calls: bool,
) -> list[Turn]:
    """Adapt one turn and the results after it. `number` counts the chat's earlier calls."""
    if turn and "tool_calls" in turn and write_calls:
        functions = [call["function"] for call in turn["tool_calls"]]
        content = _joined(turn["content"], _write(form, functions), "\n")
        # The template can no longer look the function up by the call's id.
        names = [functions[at]["name"] for at in _answered_calls(turn["tool_calls"], results)]
        results = [{"name": name} | result for name, result in zip(names, results, strict=True)]
        turn = {key: turn[key] for key in turn if key != "tool_calls"} | {"content": content}
    if turn is None or "tool_calls" not in turn:
        if results and not support.lone_results:
            results = [_as_user_turn(results)]
        return [turn, *results] if turn else results

    if turn["content"] and not support.text_before_calls:
        reasoning = _joined(turn.get("reasoning", ""), turn["content"])
        keys = "reasoning", "reasoning_content", form.reasoning and form.reasoning.history_key
        turn = turn | {key: reasoning for key in keys if key} | {"content": ""}
    if support.needs_text_arguments:
        (turn,) = _with_text_arguments([turn])
    calls, answered = turn["tool_calls"], _answered_calls(turn["tool_calls"], results)
    if form.ids is not CallIds.ANY:
        calls = [call | {"id": _id(form.ids, call, number + at)} for at, call in enumerate(calls)]
        results = [
            result | {"tool_call_id": calls[at]["id"]}
            for result, at in zip(results, answered, strict=True)
        ]
    groups = [(calls, results)]
    if len(calls) > 1 and not support.parallel_calls:
        by_call: dict[int, list[Turn]] = {at: [] for at in [*answered, *range(len(calls))]}
        for result, at in zip(results, answered, strict=True):
            by_call[at].append(result)
        groups = [([calls[at]], own) for at, own in by_call.items()]
    adapted = []
    for own_calls, own_results in groups:
        adapted.append(turn | {"tool_calls": own_calls})
        adapted += (
            [_as_user_turn(own_results)] if own_results and not support.results else own_results
        )
        turn = {"role": "assistant", "content": ""}
    return adapted


def _answered_calls(calls: list[Turn], results: list[Turn]) -> list[int]:
    """Return the index of the call that each result answers: by its id, or else by its place."""
    ids = {call.get("id"): at for at, call in enumerate(calls)}
    by_id = ids if len(ids) == len(calls) and None not in ids else {}
    return [
        by_id.get(result.get("tool_call_id"), min(at, len(calls) - 1))
        for at, result in enumerate(results)
    ]


def _id(kind: CallIds, call: Turn, number: int) -> str:
    """Return a call's id in the form that a template needs. It is the same in every later turn."""
    if kind is CallIds.NAMED:
        return f"functions.{call['function']['name']}:{number}"
    given: str = call.get("id", str(number))
    return given if _NINE_CHARACTERS.fullmatch(given) else sha256(given.encode()).hexdigest()[:9]


def _as_user_turn(results: list[Turn]) -> Turn:
    """Write tools' results as one turn of the user's, with each between tags."""
    pieces = [
        piece
        for result in results
        for piece in (_RESULT_START, _without_end_tags(result["content"]), _RESULT_END)
    ]
    return {"role": "user", "content": _all_joined(pieces, "\n")}


def _without_end_tags(content: Any) -> Any:
    """Escape the end tag in a result, or the text after it would pass for the user's."""
    if isinstance(content, str):
        return content.replace(_RESULT_END, _RESULT_END.replace("/", "\\/"))
    return [
        part | {"text": _without_end_tags(part["text"])} if "text" in part else part
        for part in content
    ]


def _adapt_system_turns(chat: list[Turn], support: TemplateSupport) -> list[Turn]:
    """Join leading system turns, or make system turns the user's, where the template needs it."""
    leading = next((at for at, turn in enumerate(chat) if turn["role"] != "system"), len(chat))
    systems, rest = chat[:leading], chat[leading:]
    if any(turn["role"] == "system" for turn in rest) and not support.later_systems:
        # They stay in their places, so that the prompt of the turns before them stays cached.
        rest = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in rest]
    if leading > 1 and not support.several_systems:
        systems = [systems[0] | {"content": _all_joined([turn["content"] for turn in systems])}]
    if not systems:
        return rest
    if not (users := [at for at, turn in enumerate(rest) if turn["role"] == "user"]):
        return (systems if support.lone_system else [t | {"role": "user"} for t in systems]) + rest
    if not support.system:
        at = users[0]
    elif _loses_system(rest[-1], support):
        at = users[-1]  # This is where Mistral's templates put it otherwise.
    else:
        return systems + rest
    rest[at] = rest[at] | {
        "content": _all_joined([turn["content"] for turn in (*systems, rest[at])])
    }
    return rest


def _loses_system(last: Turn, support: TemplateSupport) -> bool:
    """Return whether the template drops the system turn of a chat that ends on this turn."""
    if last["role"] == "tool":
        return support.results and not support.system_after_results
    return last["role"] == "assistant" and not support.system_after_replies


def _adapt_order(chat: list[Turn], support: TemplateSupport) -> list[Turn]:
    """Make the user's and the assistant's turns alternate, if the template needs them to."""
    runs: list[list[Turn]] = []  # Each becomes one turn.
    for turn in chat:
        last = runs[-1][-1] if runs else {"role": "system"}
        is_first = last["role"] == "system" and len(runs) < 2
        in_calls = last["role"] == "tool" or "tool_calls" in last
        if turn["role"] == "assistant" and is_first and not support.assistant_first:
            runs.append([{"role": "user", "content": " "}])
        elif turn["role"] == "user" and in_calls and support.results:
            runs += [] if support.user_after_results else [[{"role": "assistant", "content": ""}]]
        elif turn["role"] == last["role"] != "system" and not (in_calls or support.repeated_roles):
            runs[-1].append(turn)
            continue
        runs.append([turn])
    turns = [
        run[-1] | {"content": _all_joined([turn["content"] for turn in run])} if run[1:] else run[0]
        for run in runs
    ]
    return [
        turn | {"content": " "} if _is_empty_reply(turn) and not support.empty_replies else turn
        for turn in turns
    ]


def _is_empty_reply(turn: Turn) -> bool:
    return turn["role"] == "assistant" and not turn["content"] and "tool_calls" not in turn


def _write(form: ToolFormat, functions: list[dict[str, Any]]) -> str:
    """Write calls as text within one turn, which cannot hold the headers of messages."""
    return (PROMPTED if form.headers else form).render(functions)


def _joined(first: Any, second: Any, separator: str = "\n\n") -> Any:
    return _all_joined([first, second], separator)


def _all_joined(contents: list[Any], separator: str = "\n\n") -> Any:
    """Join turns' contents, each of which is text or a list of parts."""
    contents = [content for content in contents if content]
    if all(isinstance(content, str) for content in contents):
        return separator.join(contents)
    return [part for one in contents for part in (*as_parts(separator), *as_parts(one))][1:]


def _is_complete(function: dict[str, Any]) -> bool:
    return "description" in function and "properties" in function.get("parameters", ())


def _trial_tool(**function: Any) -> Tool:
    return {"type": "function", "function": {"name": "f", **function}}


def _with_function(tool_or_call: dict[str, Any], **values: Any) -> dict[str, Any]:
    """Copy a tool or a call, with some entries of its `function` replaced."""
    return tool_or_call | {"function": tool_or_call["function"] | values}


def _with_text_arguments(chat: list[Turn]) -> list[Turn]:
    def as_text(call: Turn) -> Turn:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return _with_function(call, arguments=text)

    return [
        turn | {"tool_calls": [*map(as_text, turn["tool_calls"])]} if "tool_calls" in turn else turn
        for turn in chat
    ]
