"""Writes the Lark grammar of a whole reply: its reasoning, then tool calls or an answer.

It refers to the subgrammar of `structured_outputs` as `@answer`, and to that of the arguments of
the N-th callable function as `@arguments_N`.
"""

from tokenloom.engine.text.grammar.lark import ANY_TEXT, LarkWriter, any_of, regex, text_without
from tokenloom.engine.text.parsing.formats import INDEX, NAME, Headers, ReasoningFormat
from tokenloom.engine.text.parsing.output_parser import FENCES, OutputFormat, Reasoning
from tokenloom.engine.text.parsing.tool_calls import ToolUse

_BARE_CALL_START = (
    rf"\s*({any_of(FENCES)}\s*)?(\[\s*)?\{{\s*"
    r'"(name"|parameters"|arguments"|id"|type"\s*:\s*"function")'
)


def reply_grammar(lark: LarkWriter, output_format: OutputFormat, has_answer: bool) -> str:
    """Return the grammar. `has_answer` says that the reply may be that of `structured_outputs`."""
    form, start, tools = output_format.reasoning, output_format.start, output_format.tools
    if form and form.headers:
        body = _messages(lark, form, form.headers, output_format, has_answer)
    else:
        body = _calls_or_answer(lark, tools, has_answer) if tools else "@answer"
    reasoning = _reasoning(lark, form, start) if form and start is not Reasoning.OVER else ""
    return lark.grammar(f"{reasoning} {lark.rule(body)}")


def _reasoning(lark: LarkWriter, form: ReasoningFormat, start: Reasoning) -> str:
    ends = form.headers.boundaries if form.headers else (form.closing,)
    rest = lark.terminal_between("", text_without(ends), form.closing)
    rest += "" if form.headers else r" /\n{1,2}/?"
    if start is Reasoning.OPTIONAL:
        return f"({lark.literal(form.opening)} {rest})?"
    may_open = start is Reasoning.ALWAYS and lark.is_special(form.opening)
    return f"{lark.literal(form.opening)}? {rest}" if may_open else rest


def _calls_or_answer(lark: LarkWriter, tools: ToolUse, has_answer: bool) -> str:
    form = tools.format
    trigger, call = form.triggers[0], lark.rule(" | ".join(_calls(lark, tools)))
    more = f"({lark.literal(form.between)} {call})*" if form.parallel and tools.parallel else ""
    calls = f"{call} {more} {lark.literal(form.closing)}"
    if form.opening:
        opening = form.opening.removeprefix(trigger)
        # Tokenizers differ in whether a space follows a marker.
        space = '" "? ' if opening.startswith(" ") else ""
        calls = f"{space}{lark.literal(opening.lstrip(' '))} {calls}"
        whole = f"{lark.literal(trigger)} {calls}"
    else:
        whole = f"{lark.literal(trigger)}? {calls}" if lark.is_special(trigger) else calls
    if tools.forced:
        return whole
    if has_answer:  # Calls that nothing opens are part of `@answer`.
        return f"{lark.literal(trigger)} {calls} | @answer"
    # Free text may hold nothing that the parser would take for the start of a call.
    text = text_without(form.triggers)
    text += f" & ~{regex(_BARE_CALL_START + ANY_TEXT)}" if tools.bare else ""
    if not form.opening:
        return f"{whole} | {lark.terminal(text)}"
    return f"{lark.terminal_between('', text, trigger)} {calls} | {lark.terminal(text)}"


def _messages(
    lark: LarkWriter,
    form: ReasoningFormat,
    headers: Headers,
    output_format: OutputFormat,
    has_answer: bool,
) -> str:
    """Return the messages that follow the reasoning: calls, or the answer."""
    tools, is_begun = output_format.tools, output_format.start is Reasoning.OVER
    header = "" if is_begun else lark.literal(headers.answer)
    if tools is None:
        return f"{header} @answer"
    call, between = lark.rule(" | ".join(_calls(lark, tools))), lark.literal(form.closing)
    calls = f"{call} ({between} {call})*" if tools.format.parallel and tools.parallel else call
    calls_alone = f"{between} {calls}" if is_begun else calls
    if tools.forced:
        return calls_alone
    if has_answer:
        return f"{calls_alone} | {header} @answer"
    text = text_without((*headers.boundaries, *tools.format.triggers))
    preamble = "" if is_begun else lark.literal(headers.preamble)
    preamble += " " + lark.terminal_between("", text, form.closing)
    return f"{calls_alone} | {preamble} {calls} | {header} {lark.terminal(text)}"


def _calls(lark: LarkWriter, tools: ToolUse) -> list[str]:
    """Return each way to write a call of each function."""
    form, calls = tools.format, []
    heads = [header + form.opening + head for header in form.headers for head in form.heads]
    tail = lark.literal(form.tail + form.closing if form.headers else form.tail)
    for number, name in enumerate(tools.functions):
        for head in heads or form.heads:
            before, is_numbered, after = head.replace(NAME, name).partition(INDEX)
            start = lark.literal(before)
            if is_numbered:
                start = lark.terminal_between(before, "/[0-9]{1,5}/", after)
            calls.append(f"{start} @arguments_{number} {tail}")
    return calls
