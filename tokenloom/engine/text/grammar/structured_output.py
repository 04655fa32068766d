"""Builds the grammar for a request's `structured_outputs` and its forced or strict tools.

The answer and each tool's arguments are separate subgrammars, so that each has its own `$ref`s and
rule names. An outer grammar in Lark puts them in their places, after any reasoning.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from tokenloom.engine.errors import RequestError, invalid
from tokenloom.engine.request import Request
from tokenloom.engine.text.grammar.arguments import MAX_GEMMA_DEPTH, ArgumentsGrammar
from tokenloom.engine.text.grammar.compiler import (
    Subgrammar,
    build_vocabulary,
    compile_error,
    serialize_grammar,
    to_subgrammar,
)
from tokenloom.engine.text.grammar.json_schema import (
    MAX_REFERENCE_DEPTH,
    answer_or_call,
    prepare_schema,
)
from tokenloom.engine.text.grammar.lark import LarkWriter
from tokenloom.engine.text.grammar.reply import reply_grammar
from tokenloom.engine.text.parsing.formats import Syntax
from tokenloom.engine.text.parsing.output_parser import OutputFormat
from tokenloom.engine.text.parsing.schemas import Schema
from tokenloom.engine.text.parsing.tool_calls import ToolUse
from tokenloom.engine.text.tokenizer import Tokenizer
from tokenloom.engine.validation import boolean, checked_object, checked_size, json_or_its_text

if TYPE_CHECKING:
    from llguidance import LLTokenizer

KINDS = ("json", "json_object", "regex", "grammar", "choice")
MAX_GRAMMAR_CHARACTERS = 1 << 16  # of a regex, of a grammar, and of all choices together
_REMEMBERED_GRAMMARS = 4096
# With any of these keywords, an object may have properties beyond those in `properties`.
_OPEN_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}


def checked_structured_outputs(field: str, value: Any) -> dict[str, Any]:
    """Validate the form and size of `structured_outputs`, which has exactly one of `KINDS`."""
    given = checked_object(field, value, (*KINDS, "strict"))
    options = {} if boolean(f"{field}.strict", given.pop("strict", True)) else {"strict": False}
    if given.get("json_object") is False:
        del given["json_object"]
    if len(given) != 1:
        raise invalid(field, list(given), f"an object with exactly one of {', '.join(KINDS)}")
    ((kind, content),) = given.items()
    field = f"{field}.{kind}"
    if kind == "json":
        content = json_or_its_text(field, content)
    elif kind == "json_object":
        if content is not True:
            raise invalid(field, content, "true")
    elif kind == "choice":
        texts = isinstance(content, list | tuple) and all(isinstance(c, str) for c in content)
        if not (texts and content):
            raise invalid(field, content, "a list of at least one string")
        content = list(dict.fromkeys(content))
        checked_size(field, "".join(content), MAX_GRAMMAR_CHARACTERS)
    else:
        checked_size(field, content, MAX_GRAMMAR_CHARACTERS)
    return {kind: content, **options}


def has_grammar(request: Request, output_format: OutputFormat | None) -> bool:
    """Return whether a grammar constrains the request's output."""
    tools = output_format.tools if output_format else None
    return bool(request.structured_outputs or (tools and tools.enforced))


class GrammarBuilder:
    """Builds requests' grammars, and checks that they compile. It is thread-safe.

    It loads llguidance when the first request needs a grammar.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Sequence[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, end_ids
        self._lock = threading.Lock()
        # The arguments of `build_vocabulary`, with which the workers build the same one.
        self.vocabulary: tuple[str, int, list[int]] | None = None
        self._loaded: LLTokenizer | None = None
        # Why each recent grammar does not compile, by its digest. Agents send the same every turn.
        self._errors: dict[bytes, str] = {}

    def for_request(self, request: Request, output_format: OutputFormat | None) -> str | None:
        """Return the request's serialized grammar, or None if its output is unconstrained."""
        if not has_grammar(request, output_format):
            return None
        tools = output_format.tools if output_format else None
        # A forced call leaves no answer to shape.
        answer = None if tools and tools.forced else request.structured_outputs
        field = "structured_outputs" if answer else "tools"
        self._check_conflicts(field, request)
        vocabulary = self._load(field)
        named = {"answer": self._answer(answer)} if answer else {}
        if output_format is None:
            return serialize_grammar(named["answer"], {})
        ids = {marker: self._tokenizer.added_id(marker) for marker in output_format.markers}
        # llguidance never matches a token that it counts as special to text.
        special = {
            marker: token
            for marker, token in ids.items()
            if token is not None and vocabulary.is_special_token(token)
        }
        if tools:
            places = {tool["function"]["name"]: at for at, tool in enumerate(request.tools or ())}
            for number, name in enumerate(tools.functions):
                origin = f"tools[{places[name]}].function.parameters"
                named[f"arguments_{number}"] = self._arguments(origin, tools, name, special)
            if answer and tools.bare:
                named["answer"] = _with_bare_calls(named, tools)
        outer = reply_grammar(LarkWriter(special), output_format, bool(answer))
        grammar = serialize_grammar({"lark_grammar": outer}, named)
        _raise_if_error(field, self._error_of(grammar))
        return grammar

    def _answer(self, given: Mapping[str, Any]) -> Subgrammar:
        kind = next(kind for kind in KINDS if kind in given)
        field = f"structured_outputs.{kind}"
        if kind in ("json", "json_object"):
            schema = given[kind] if kind == "json" else {"type": "object"}
            return self._for_schema(field, schema, given.get("strict", True), _as_json)
        subgrammar = to_subgrammar(field, kind, given[kind])
        _raise_if_error(field, self._error_alone(subgrammar))
        return subgrammar

    def _arguments(
        self, field: str, tools: ToolUse, name: str, special: Mapping[str, int]
    ) -> Subgrammar:
        form, strict = tools.format, bool(tools.functions[name].get("strict"))
        schema = {"type": "object"}
        if tools.forced or strict:
            schema = _arguments_schema(field, tools.functions[name].get("parameters"))
        if form.arguments is Syntax.JSON:
            return self._for_schema(field, schema, strict, _as_json)

        def as_lark(prepared: Schema) -> Subgrammar:
            grammar = ArgumentsGrammar(LarkWriter(special), form, field, prepared, strict)
            return {"lark_grammar": grammar.write()}

        depth = MAX_GEMMA_DEPTH if form.arguments is Syntax.GEMMA else MAX_REFERENCE_DEPTH
        return self._for_schema(field, schema, strict, as_lark, depth)

    def _for_schema(
        self,
        field: str,
        schema: Any,
        strict: bool,
        write: Callable[[Schema], Subgrammar],
        max_depth: int = MAX_REFERENCE_DEPTH,
    ) -> Subgrammar:
        """Return a schema's grammar. If it is not strict, it loses what does not compile."""
        subgrammar = write(prepare_schema(field, schema, strict, None, max_depth))
        if (error := self._error_alone(subgrammar)) and not strict:
            subgrammar = write(prepare_schema(field, schema, strict, self._compiles, max_depth))
            error = self._error_alone(subgrammar)
        _raise_if_error(field, error)
        return subgrammar

    def _compiles(self, schema: Schema) -> bool:
        return not self._error_alone(_as_json(schema))

    def _error_alone(self, subgrammar: Subgrammar) -> str:
        """Compile a subgrammar by itself, since the outer one's first mask does not reach it."""
        return self._error_of(serialize_grammar(subgrammar, {}))

    def _error_of(self, grammar: str) -> str:
        if (error := self._errors.get(key := sha256(grammar.encode()).digest())) is None:
            assert self._loaded is not None
            error = compile_error(self._loaded, grammar)
            if len(self._errors) >= _REMEMBERED_GRAMMARS:
                self._errors.clear()
            self._errors[key] = error
        return error

    def _check_conflicts(self, field: str, request: Request) -> None:
        what = field if field == "structured_outputs" else "a forced or strict tool"
        if not self._end_ids:
            message = f"{what} needs an end token, and the model has none: give its eos_token_id"
            raise RequestError("unsupported", field, message + " in hf_overrides")
        if request.ignore_eos:
            message = f"with {what} the output ends where its grammar does; leave ignore_eos out"
            raise RequestError("conflict", "ignore_eos", message)
        if request.end_ids is not None and set(request.end_ids) != set(self._end_ids):
            message = f"{what} ends on the model's end tokens {self._end_ids}; leave end_ids out"
            raise RequestError("conflict", "end_ids", message)

    def _load(self, field: str) -> "LLTokenizer":
        """Return llguidance's vocabulary, which is built once."""
        with self._lock:
            if self._loaded is None:
                self.vocabulary = self._tokenizer.backend_json(), self._vocab_size, [*self._end_ids]
                try:
                    self._loaded = build_vocabulary(*self.vocabulary)
                except ValueError as error:
                    message = f"{field} cannot work with this model's tokenizer: {error}"
                    raise RequestError("unsupported", field, message[:300]) from None
            return self._loaded


def _as_json(schema: Schema) -> Subgrammar:
    return {"json_schema": schema}


def _with_bare_calls(named: Mapping[str, Subgrammar], tools: ToolUse) -> Subgrammar:
    """Return one subgrammar for both the answer and the calls that have no marker.

    Both may begin with a brace, and the lexer cannot go back from one subgrammar to another.
    """
    if "json_schema" not in named["answer"]:
        message = (
            "this model's tool calls are bare JSON, so beside them structured_outputs must be json "
            "or json_object; leave it out, or set tool_choice to 'none' or 'required'"
        )
        raise RequestError("conflict", "structured_outputs", message)
    functions = {
        name: named[f"arguments_{number}"]["json_schema"]
        for number, name in enumerate(tools.functions)
    }
    return _as_json(answer_or_call(named["answer"]["json_schema"], functions))


def _arguments_schema(field: str, parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a function's schema, closed to unlisted arguments unless it says otherwise."""
    schema: dict[str, Any] = {"type": "object", **(parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise invalid(f"{field}.type", schema["type"], "'object'")
    listed, required = schema.get("properties"), schema.get("required", [])
    if isinstance(listed, dict) and isinstance(required, list):
        is_complete = all(isinstance(name, str) and name in listed for name in required)
        if is_complete and not schema.keys() & _OPEN_KEYWORDS:
            schema.setdefault("additionalProperties", False)
    return schema


def _raise_if_error(field: str, error: str) -> None:
    if error:
        raise RequestError("invalid_value", field, f"{field} cannot be enforced: {error}")
