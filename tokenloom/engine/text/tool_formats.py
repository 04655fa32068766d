"""How each family of models writes its tool calls."""

import json
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

NAME = "\0"  # stands for the function's name in a head
Pieces = tuple[str, ...]  # a marker is always a piece of its own, since it may be one token


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `opening`, each one's head, arguments and `tail` with `between`, and `closing`."""

    markers: Pieces  # the first of them announces calls
    opening: Pieces
    heads: tuple[Pieces, ...]  # the usual one first
    tail: Pieces
    between: Pieces
    closing: Pieces
    several: bool = True  # a grammar allows more than one call a turn
    bare: bool = False  # calls that begin the answer need no marker
    listed: bool = False  # they may be in a JSON list
    short_ids: bool = False

    def new_id(self) -> str:
        """Mistral's templates take only ids of nine letters and digits."""
        return secrets.token_hex(5)[:9] if self.short_ids else f"call_{secrets.token_hex(12)}"

    def written(self, functions: Iterable[Mapping[str, Any]]) -> str:
        """Calls, each with a `name` and `arguments`, as the model would write them."""
        calls = [
            "".join(self.heads[0]).replace(NAME, function["name"])
            + json.dumps(function["arguments"], ensure_ascii=False)
            + "".join(self.tail)
            for function in functions
        ]
        return "".join([*self.opening, "".join(self.between).join(calls), *self.closing])


_HEAD = (f'{{"name": "{NAME}", "arguments": ',)
HERMES = ToolFormat(
    markers=("<tool_call>", "</tool_call>"),
    opening=("<tool_call>", "\n"),
    heads=(_HEAD,),
    tail=("}",),
    between=("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
    closing=("\n", "</tool_call>"),
)
LLAMA3 = ToolFormat(
    markers=("<|python_tag|>",),
    opening=(),
    heads=(
        (f'{{"name": "{NAME}", "parameters": ',),
        (f'{{"type": "function", "name": "{NAME}", "parameters": ',),
    ),
    tail=("}",),
    between=("; ",),
    closing=(),
    several=False,  # its templates refuse such a turn
    bare=True,
)
MISTRAL = ToolFormat(
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    opening=("[TOOL_CALLS]", " ", "["),
    heads=(_HEAD,),
    tail=("}",),
    between=(", ",),
    closing=("]",),
    listed=True,
    short_ids=True,
)
# Mistral's later tokenizers. The parser reads both spellings; a grammar has to choose.
MISTRAL_ARGS = replace(
    MISTRAL,
    opening=("[TOOL_CALLS]",),
    heads=((NAME, "[ARGS]"),),
    tail=(),
    between=("[TOOL_CALLS]",),
    closing=(),
)
# For a model with no format of its own, under a grammar. Allowed several calls, one that was never
# trained on them repeats the first until its tokens run out.
PLAIN_LIST = replace(MISTRAL, markers=(), opening=("[",), several=False, bare=True, short_ids=False)


def tool_format(setting: str, template: str) -> ToolFormat | None:
    """By the setting `tool_call_parser`. None if `auto` finds no format that we can read."""
    mistral = MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    if setting != "auto":
        return {"hermes": HERMES, "llama3_json": LLAMA3, "mistral": mistral}[setting]
    if "[TOOL_CALLS]" in template:
        return mistral
    if "<tool_call>" in template:
        holds_xml = "<function=" in template or "<arg_key>" in template
        return None if holds_xml else HERMES
    return LLAMA3 if "ipython" in template and '"parameters"' in template else None
