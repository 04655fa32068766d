"""How each model family writes its reasoning and its tool calls, as data.

The parser reads a reply by these descriptions, grammars are written from them, and so are the calls
of a history that a chat template leaves out. In their texts, `$name` stands for a function's name,
`$index` for the number of a call, `$key` for an argument's name, and `$string` for whether its
value is a string. The parser takes any whitespace where they have some, and next to a marker.
"""

# DeepSeek spells its markers with full-width bars.
# ruff: noqa: RUF001

import enum
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

NAME, INDEX, KEY, IS_STRING = "$name", "$index", "$key", "$string"
GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class Headers:
    """For a family whose reply is a series of messages, each a header and then a body."""

    body: str  # ends a header
    ends: tuple[str, ...]  # Any of these ends a body.
    starts: tuple[str, ...]  # These belong to a header, so they end a body that has no end.
    answer: str  # the header of the answer
    preamble: str  # the header of text that comes before calls
    reasoning: re.Pattern[str]  # is found in the header of reasoning
    words: re.Pattern[str]  # matches all that a header may hold, from its start
    announce_calls: bool = False  # A header names the function, and the body is only its arguments.

    @property
    def boundaries(self) -> tuple[str, ...]:
        """The markers that no body may hold."""
        return (*self.ends, *self.starts)


@dataclass(frozen=True)
class ReasoningFormat:
    """How a model family sets its reasoning apart from its answer."""

    signs: tuple[str, ...]  # A template that has all of these has this format.
    markers: tuple[str, ...]  # the parts of the texts below that may be tokens of their own
    opening: str
    closing: str  # begins with a marker, and leads up to the answer or to the next header
    label: str = ""  # what the model writes after `opening`, before its reasoning
    headers: Headers | None = None
    history_key: str | None = None  # where templates read past reasoning, besides the usual keys
    in_content: bool = False  # Past reasoning is written into the turn's text.

    @property
    def end_marker(self) -> str:
        """The marker that ends the reasoning."""
        return self.headers.ends[0] if self.headers else self.closing


THINK = ReasoningFormat(("</think>",), ("<think>", "</think>"), "<think>", "</think>")
MISTRAL_THINK = ReasoningFormat(
    ("[/THINK]",), ("[THINK]", "[/THINK]"), "[THINK]", "[/THINK]", in_content=True
)
GEMMA_THOUGHT = ReasoningFormat(
    ("<channel|>",), ("<|channel>", "<channel|>"), "<|channel>", "<channel|>", label="thought\n"
)
HARMONY_ANALYSIS = ReasoningFormat(
    signs=("<|channel|>", "<|message|>", "<|end|>"),
    markers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
    opening="<|channel|>analysis<|message|>",
    closing="<|end|><|start|>assistant",
    headers=Headers(
        body="<|message|>",
        ends=("<|end|>", "<|call|>"),
        starts=("<|start|>", "<|channel|>"),
        answer="<|channel|>final<|message|>",
        preamble="<|channel|>commentary<|message|>",
        reasoning=re.compile(r"<\|channel\|>\s*analysis"),
        words=re.compile(r"(?:\s|<\|\w+\|>\s*\w*|to=[\w.:/-]*|json\b)*"),
        announce_calls=True,
    ),
    history_key="thinking",
)
MUSE_SELF = ReasoningFormat(
    signs=("to=self", "<|message|>", "<|eom|>"),
    markers=("<|start|>", "<|message|>", "<|eom|>"),
    opening=" to=self<|message|>",
    closing="<|eom|><|start|>assistant",
    headers=Headers(
        body="<|message|>",
        ends=("<|eom|>",),
        starts=("<|start|>", "<|message|>"),
        answer=" to=user<|message|>",
        preamble=" to=user<|message|>",
        reasoning=re.compile(r"\bto=self\s*(<|$)"),
        words=re.compile(r"(?:\s|<\|start\|>\s*\w*|to=[\w.:/-]*)*"),
    ),
)
_REASONING_FORMATS = (HARMONY_ANALYSIS, MUSE_SELF, GEMMA_THOUGHT, MISTRAL_THINK, THINK)


class Syntax(enum.Enum):
    """A way to write a call's arguments as one object."""

    JSON = enum.auto()
    GEMMA = enum.auto()  # JSON with bare keys, and with raw strings between `GEMMA_QUOTE`s


@dataclass(frozen=True)
class Tags:
    """Arguments as a series of tagged values. A string is raw text, and any other value is JSON."""

    key: str  # what comes before a value
    end: str  # what comes after it
    gap: str = ""  # what follows `end`
    python_literals: bool = False  # Some of the family's templates write True, False and None.


class CallIds(enum.Enum):
    """The ids that a family's templates need the calls of a history to have."""

    ANY = enum.auto()
    NINE_CHARACTERS = enum.auto()
    NAMED = enum.auto()  # `functions.NAME:INDEX`, which is the only place that shows the name


@dataclass(frozen=True)
class ToolFormat:
    """How a model family writes tool calls.

    The text is `opening`, then the calls separated by `between`, then `closing`. Each call is one
    of `heads`, its arguments, and `tail`. With `headers`, each call is a message of its own.
    A grammar cannot go back, so a `between` that is not empty may not be the start of `closing`.
    """

    signs: tuple[str, ...]  # A template that has all of these has this format.
    markers: tuple[str, ...]  # the parts of the texts below that may be tokens of their own
    triggers: tuple[str, ...]  # Calls begin at any of these, of which the first is the usual one.
    opening: str
    heads: tuple[str, ...]  # the usual one first
    tail: str
    between: str
    closing: str
    arguments: Syntax | Tags = Syntax.JSON
    other_heads: tuple[str, ...] = ()  # The parser takes these too, but no grammar allows them.
    headers: tuple[str, ...] = ()
    reasoning: ReasoningFormat | None = None  # describes the messages that `headers` belong to
    turn_ends: tuple[str, ...] = ()  # The model writes these to wait for the calls' results.
    parallel: bool = True  # A grammar allows more than one call in a reply.
    bare: bool = False  # JSON calls at the start of the reply need no trigger.
    ids: CallIds = CallIds.ANY

    @cached_property
    def named_heads(self) -> tuple[str, ...]:
        """The heads that the parser matches. It reads a JSON object by its keys instead."""
        return tuple(head for head in (*self.heads, *self.other_heads) if not head.startswith("{"))

    def new_id(self) -> str:
        """Generate an id for a call, of a form that the family's template accepts back."""
        is_short = self.ids is CallIds.NINE_CHARACTERS
        return secrets.token_hex(5)[:9] if is_short else f"call_{secrets.token_hex(12)}"

    def render(self, functions: Iterable[Mapping[str, Any]]) -> str:
        """Write calls, each with a `name` and `arguments`, as the model would."""
        calls = [
            self.heads[0].replace(INDEX, str(index)).replace(NAME, function["name"])
            + _written(self.arguments, function["arguments"])
            + self.tail
            for index, function in enumerate(functions)
        ]
        return self.opening + self.between.join(calls) + self.closing


def _written(syntax: Syntax | Tags, value: Any) -> str:
    if isinstance(syntax, Tags):
        return "".join(
            syntax.key.replace(IS_STRING, json.dumps(isinstance(item, str))).replace(KEY, key)
            + (item if isinstance(item, str) else _written(Syntax.JSON, item))
            + syntax.end
            + syntax.gap
            for key, item in value.items()
        )
    if syntax is Syntax.GEMMA and isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if syntax is Syntax.GEMMA and isinstance(value, list):
        return f"[{','.join(_written(syntax, item) for item in value)}]"
    if syntax is Syntax.GEMMA and isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_written(syntax, item)}' for key, item in value.items())}}}"
    return json.dumps(value, ensure_ascii=False)


HERMES = ToolFormat(
    signs=("<tool_call>", '"arguments"'),
    markers=("<tool_call>", "</tool_call>"),
    triggers=("<tool_call>",),
    opening="<tool_call>\n",
    heads=('{"name": "$name", "arguments": ',),
    tail="}",
    between="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
)
# For a model whose template shows no format. A grammar allows it only one call, because a model
# that was never trained on calls repeats the first until it reaches max_tokens.
PROMPTED = replace(HERMES, signs=(), parallel=False, bare=True)
QWEN_XML = replace(
    HERMES,
    signs=("<tool_call>", "<function="),
    triggers=("<tool_call>", "<function="),  # Qwen3-Coder often leaves the first out.
    heads=("<function=$name>\n",),
    arguments=Tags("<parameter=$key>\n", "\n</parameter>", "\n", python_literals=True),
    tail="</function>",
)
GLM = ToolFormat(
    signs=("<tool_call>", "<arg_key>"),
    markers=(*HERMES.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    triggers=("<tool_call>",),
    opening="<tool_call>",
    heads=("$name",),
    arguments=Tags("<arg_key>$key</arg_key><arg_value>", "</arg_value>"),
    tail="",
    between="</tool_call><tool_call>",
    closing="</tool_call>",
    turn_ends=("<|observation|>",),
)
GLM_4_5 = replace(
    GLM,
    signs=("<tool_call>", "</arg_key>\n<arg_value>"),
    heads=("$name\n",),
    arguments=Tags("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>", "\n"),
    between="</tool_call>\n<tool_call>",
)
MINIMAX = ToolFormat(
    signs=("<minimax:tool_call>",),
    markers=("<minimax:tool_call>", "</minimax:tool_call>"),
    triggers=("<minimax:tool_call>", "<invoke name="),
    opening="<minimax:tool_call>\n",
    heads=('<invoke name="$name">\n',),
    arguments=Tags('<parameter name="$key">', "</parameter>", "\n"),
    tail="</invoke>\n",
    between="",
    closing="</minimax:tool_call>",
)
MUSE = ToolFormat(
    signs=("<atem:function_calls>",),
    markers=(),
    triggers=("<atem:function_calls>", "<atem:invoke name="),
    headers=(" to=$name<|message|>",),
    reasoning=MUSE_SELF,
    opening="<atem:function_calls>\n",
    heads=('<atem:invoke name="$name">\n',),
    arguments=Tags('<atem:parameter name="$key">', "</atem:parameter>", "\n"),
    tail="</atem:invoke>\n",
    between="",
    closing="</atem:function_calls>",
)
HARMONY = ToolFormat(
    signs=HARMONY_ANALYSIS.signs,
    markers=(),
    triggers=(),
    headers=(
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.$name<|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.$name json<|message|>",
        " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>",
        " to=functions.$name<|channel|>commentary json<|message|>",
    ),
    reasoning=HARMONY_ANALYSIS,
    opening="",
    heads=("",),
    tail="",
    between="",
    closing="",
    turn_ends=("<|call|>",),
    parallel=False,
)
GEMMA_4 = ToolFormat(
    signs=("<|tool_call>", GEMMA_QUOTE),
    markers=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    triggers=("<|tool_call>",),
    opening="<|tool_call>",
    heads=("call:$name",),
    other_heads=(":$name", "$name"),
    arguments=Syntax.GEMMA,
    tail="",
    between="<tool_call|><|tool_call>",
    closing="<tool_call|>",
    turn_ends=("<|tool_response>",),
)
KIMI = ToolFormat(
    signs=("<|tool_calls_section_begin|>",),
    markers=(
        "<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_argument_begin|>",
        "<|tool_call_end|>", "<|tool_calls_section_end|>",
    ),
    triggers=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
    opening="<|tool_calls_section_begin|>",
    heads=("<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",),
    other_heads=("<|tool_call_begin|>$name<|tool_call_argument_begin|>",),
    tail="<|tool_call_end|>",
    between="",
    closing="<|tool_calls_section_end|>",
    ids=CallIds.NAMED,
)  # fmt: skip
DEEPSEEK_V3_1 = ToolFormat(
    signs=("<｜tool▁calls▁begin｜>",),
    markers=(
        "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ),
    triggers=("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"),
    opening="<｜tool▁calls▁begin｜>",
    heads=("<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",),
    tail="<｜tool▁call▁end｜>",
    between="",
    closing="<｜tool▁calls▁end｜>",
)  # fmt: skip
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    signs=("<｜tool▁calls▁begin｜>", "```json"),
    heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",),
    other_heads=DEEPSEEK_V3_1.heads,
    tail="\n```<｜tool▁call▁end｜>",
    between="\n",
)


def _dsml(block: str, space: str = "") -> ToolFormat:
    """Describe a version of DeepSeek's markup. They differ only in the names of their tags."""
    tag = f"｜DSML｜{space}"
    key = f'<{tag}parameter name="$key" string="$string">'
    return ToolFormat(
        signs=(f"<{tag}{block}>",),
        markers=("｜DSML｜",),
        triggers=(f"<{tag}{block}>", f"<{tag}invoke"),
        opening=f"<{tag}{block}>\n",
        heads=(f'<{tag}invoke name="$name">\n',),
        arguments=Tags(key, f"</{tag}parameter>", "\n"),
        tail=f"</{tag}invoke>\n",
        between="",
        closing=f"</{tag}{block}>",
    )


LLAMA_3 = ToolFormat(
    signs=("ipython", '"parameters"'),
    markers=("<|python_tag|>",),
    triggers=("<|python_tag|>",),
    opening="",
    heads=(
        '{"name": "$name", "parameters": ',
        '{"type": "function", "name": "$name", "parameters": ',
    ),
    tail="}",
    between="; ",
    closing="",
    parallel=False,  # Its templates refuse a message with several calls.
    bare=True,
)
MISTRAL = ToolFormat(
    signs=("[TOOL_CALLS]",),
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    triggers=("[TOOL_CALLS]",),
    opening="[TOOL_CALLS] [",
    heads=HERMES.heads,
    other_heads=("$name[ARGS]", "$name[CALL_ID]$index[ARGS]", "$name"),
    tail="}",
    between=", ",
    closing="]",
    ids=CallIds.NINE_CHARACTERS,
)
# The format of Mistral's newer tokenizers. The parser reads both, but a grammar has to choose one.
MISTRAL_ARGS = replace(
    MISTRAL,
    signs=("[TOOL_CALLS]", "[ARGS]"),
    opening="[TOOL_CALLS]",
    heads=("$name[ARGS]",),
    tail="",
    between="[TOOL_CALLS]",
    closing="",
)

# The versions of each format, by the value of `tool_call_parser`. The first whose signs a template
# has is taken, so a format comes before any whose signs are a part of its own.
TOOL_FORMATS: dict[str, tuple[ToolFormat, ...]] = {
    "openai": (HARMONY,),
    "muse_glimmer": (MUSE,),
    "gemma4": (GEMMA_4,),
    "kimi_k2": (KIMI,),
    "deepseek_v32": (_dsml("calls", " "), _dsml("tool_calls"), _dsml("function_calls")),
    "deepseek_v3": (DEEPSEEK_V3, DEEPSEEK_V3_1),
    "minimax_m2": (MINIMAX,),
    "mistral": (MISTRAL_ARGS, MISTRAL),
    "glm47": (GLM_4_5, GLM),
    "qwen3_xml": (QWEN_XML,),
    "hermes": (HERMES,),
    "llama3_json": (LLAMA_3,),
}


def detect_tool_format(parser: str, template: str) -> ToolFormat:
    """Return the format that `tool_call_parser` names or, for `auto`, the one in the template.

    `template` is its source, and what it makes of a chat with calls.
    """
    versions = TOOL_FORMATS.get(parser)
    for form in versions or (form for known in TOOL_FORMATS.values() for form in known):
        if all(sign in template for sign in form.signs):
            return form
    return versions[-1] if versions else PROMPTED


def detect_reasoning_format(parser: str, template: str) -> ReasoningFormat | None:
    """Return the format that `reasoning_parser` names or, for `auto`, the one in the template."""
    if parser != "auto":
        return None if parser == "none" else THINK
    known = (form for form in _REASONING_FORMATS if all(sign in template for sign in form.signs))
    return next(known, None)


def split_at(text: str, separators: Iterable[str]) -> list[str]:
    """Split a text before and after each of the separators in it."""
    pattern = "|".join(map(re.escape, separators))
    return [piece for piece in (re.split(f"({pattern})", text) if pattern else [text]) if piece]
