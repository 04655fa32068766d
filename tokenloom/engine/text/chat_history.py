"""Rewrites a chat into one that the model's template takes, and shows in full.

Templates refuse or silently drop much of what clients send: a second system turn, several calls at
once, a tool's result. `adapt_chat` changes only what `TemplateSupport` says a template cannot take.
"""

import json
import re
from collections.abc import Iterator
from hashlib import sha256
from typing import Any

from tokenloom.engine.text.parsing.formats import PROMPTED, CallIds, ReasoningFormat, ToolFormat
from tokenloom.engine.text.template_support import (
    NO_PARAMETERS,
    TemplateSupport,
    Tool,
    Turn,
    with_function,
    with_text_arguments,
)

_NINE_CHARACTERS = re.compile(r"[A-Za-z0-9]{9}")
_RESULT_START, _RESULT_END = "<tool_response>", "</tool_response>"
_EXAMPLE = {"name": "function_name", "arguments": {"argument_name": "value"}}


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
        with_function(
            tool,
            description=tool["function"].get("description", ""),
            parameters=NO_PARAMETERS | tool["function"].get("parameters", {}),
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
        (turn,) = with_text_arguments([turn])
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
