"""Renders chat messages and tools to a prompt with the model's Jinja chat template.

Before it calls `apply_chat_template`, `escaping.py` keeps typed markers as plain text, and
`chat_history.py` rewrites whatever the template would refuse or drop.
"""

import inspect
import os
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, get_args

from tokenloom.engine.config import Config
from tokenloom.engine.errors import ConfigError, RequestError, quoted
from tokenloom.engine.request import Effort, Request
from tokenloom.engine.text.chat_history import adapt_chat, adapt_tools, as_parts, with_tools_written
from tokenloom.engine.text.escaping import Escaper, markers_in
from tokenloom.engine.text.parsing.formats import (
    PROMPTED,
    THINK,
    ReasoningFormat,
    ToolFormat,
    detect_reasoning_format,
    detect_tool_format,
)
from tokenloom.engine.text.parsing.tool_calls import ToolUse
from tokenloom.engine.text.template_support import TemplateSupport, Tool, Turn
from tokenloom.engine.validation import checked_text

# The variables in which templates take each of a request's hints.
_SWITCHES = ("enable_thinking", "thinking")
_EFFORTS = ("reasoning_effort", "reasoning_strength")
_HINTS = (*_SWITCHES, *_EFFORTS, "verbosity")
_USUAL_EFFORTS = ("low", "medium", "high")
_HI = {"role": "user", "content": "Hi"}


class ChatTemplate:
    """A model's chat template, or the one in the `chat_template` setting. It is thread-safe."""

    def __init__(
        self, config: Config, hf_tokenizer: Any, special_tokens: list[str], placeholders: list[str]
    ) -> None:
        self._hf_tokenizer, own = hf_tokenizer, hf_tokenizer.chat_template
        self.source = _load_source(config.chat_template, hf_tokenizer)
        # Some checkpoints keep a second template for requests with tools.
        has_several = config.chat_template is None and isinstance(own, dict)
        self._tool_source = (has_several and own.get("tool_use")) or self.source
        self._config = config
        self._supports = {
            source: TemplateSupport(partial(self._apply, source, {"add_generation_prompt": True}))
            for source in (self.source, self._tool_source)
        }
        self._nearest_effort = cache(self._find_nearest_effort)
        parameters = inspect.signature(hf_tokenizer.apply_chat_template).parameters
        self._reserved_names = {"messages", *parameters}
        self._special_tokens, self._placeholders = special_tokens, placeholders
        # No user can guess this string. It marks where to split the prompt, and probes templates.
        self._sentinel = secrets.token_hex(16)
        self._needs_parts = bool(placeholders) and not self._takes_string_content()
        self._defaults = self._default_variables(config.default_chat_template_kwargs or {})

    @cached_property
    def tool_format(self) -> ToolFormat:
        """The format of the model's tool calls."""
        source = self._tool_source
        evidence = source + self._supports[source].sample if source else ""
        return detect_tool_format(self._config.tool_call_parser, evidence)

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        """The format of the model's reasoning, or None if its replies are not parsed for any."""
        return detect_reasoning_format(self._config.reasoning_parser or "auto", self.source or "")

    @cached_property
    def _escaper(self) -> Escaper:
        added, supports = self._hf_tokenizer.get_added_vocab(), self._supports.values()
        reasoning = detect_reasoning_format("auto", self.source or "") or THINK
        own = *self.tool_format.markers, *(() if reasoning.headers else reasoning.markers)
        return Escaper(
            self._sentinel,
            special={*self._special_tokens},
            placeholders={*self._placeholders},
            of_turns=markers_in("".join(one.sample_turns for one in supports), added),
            of_results=markers_in("".join(one.sample_result for one in supports), added),
            of_replies={marker for marker in own if marker in added},
        )

    def render(self, request: Request, tool_use: ToolUse | None) -> list[str]:
        """Return the prompt's text, in pieces for `Tokenizer.encode`.

        The text is split inside each token that was escaped, so that it is encoded as plain text.
        """
        source = self._tool_source if request.tools else self.source
        if source is None:
            message = "the model has no chat template: send a prompt, or set chat_template"
            raise RequestError("unsupported", "messages", message)
        apply = partial(self._apply, source, self._options(request, source))
        support, form = self._supports[source], self.tool_format
        tools, messages = self._escaper.tools(request.tools or []), request.messages or ()
        continued = len(messages) - 1 if request.continue_final_message else None
        chat = [self._escaper.turn(turn, at == continued) for at, turn in enumerate(messages)]
        # A template that lists tools for some unknown format would teach the model that one.
        is_prompted = tool_use is not None and form is PROMPTED
        chat = adapt_chat(chat, support, form, self.reasoning_format, is_prompted)
        text = None
        if tools and not is_prompted and (support.tools or not tool_use):
            # Templates that spell schemas out fail on some, such as an enum of numbers.
            with suppress(RequestError):
                text = apply(chat, adapt_tools(tools, support))
        if text is None:
            chat = with_tools_written(chat, tools, form) if tool_use else chat
            text = apply(chat, [] if support.needs_tool_list else None)
        return checked_text("messages", text).split(self._sentinel)

    def after_reply(self) -> str:
        """Return the text that the template writes after the assistant's last reply, if any."""
        chat = [_HI, {"role": "assistant", "content": self._sentinel}]
        try:
            text = self._apply(self.source, {}, chat, None)
        except RequestError:
            return ""
        return text.partition(self._sentinel)[2]

    def _takes_string_content(self) -> bool:
        """Probe whether content may be a string. Some multimodal templates read only parts."""
        chat = [{"role": "user", "content": self._sentinel}]
        try:
            text = self._hf_tokenizer.apply_chat_template(
                chat, chat_template=self.source, tokenize=False
            )
        except Exception:
            return False
        return self._sentinel in text

    def _default_variables(self, given: dict[str, Any]) -> dict[str, Any]:
        """Check `default_chat_template_kwargs`, and give its hints under all their names."""
        sources = f"{self.source or ''} {self._tool_source or ''}"
        try:
            self._check_variables(given, sources)
        except RequestError as error:
            raise ConfigError(f"default_chat_template_kwargs: {error}; leave it out") from None
        return self._hints(Request(chat_template_kwargs=given), sources) | given

    def _check_variables(self, names: Iterable[str], source: str) -> None:
        for name in names:
            if name in self._reserved_names or not (name in _HINTS or _mentions(source, name)):
                message = f"the chat template has no variable {quoted(name)} to set"
                raise RequestError("invalid_value", "chat_template_kwargs", message)

    def _options(self, request: Request, source: str) -> dict[str, Any]:
        """Return the request's options and variables, as `apply_chat_template` takes them."""
        continuing, given = request.continue_final_message, request.chat_template_kwargs or {}
        if continuing and request.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt exclude each other"
            raise RequestError("conflict", "continue_final_message", message)
        self._check_variables(given, source)
        return {
            "add_generation_prompt": not continuing and request.add_generation_prompt is not False,
            "continue_final_message": continuing,
            **self._defaults,
            **self._hints(request, source),
            **given,
        }

    def _hints(self, request: Request, source: str) -> dict[str, Any]:
        """Return the variables that steer reasoning, under every name that templates give them.

        A template ignores those that it does not have.
        """
        given, effort = request.chat_template_kwargs or {}, request.reasoning_effort
        thinks = request.enable_thinking
        if thinks is None and effort is not None:
            thinks = effort != "none"
        thinks = next((given[name] for name in _SWITCHES if name in given), thinks)
        level = effort and self._nearest_effort(source, effort)
        level = next((given[name] for name in _EFFORTS if name in given), level)
        hints = dict.fromkeys(_SWITCHES, thinks) | dict.fromkeys(_EFFORTS, level)
        named = *hints.items(), ("verbosity", request.verbosity)
        return {name: value for name, value in named if value is not None}

    def _find_nearest_effort(self, source: str, wanted: str) -> str | None:
        """Return the nearest level that is usual or that the template names, and that it takes."""
        levels = get_args(Effort)
        for level in sorted(levels, key=lambda one: abs(levels.index(one) - levels.index(wanted))):
            if level in _USUAL_EFFORTS or re.search(f"[\"']{level}[\"']", source):
                with suppress(RequestError):
                    self._apply(source, dict.fromkeys(_EFFORTS, level), [_HI], None)
                    return str(level)
        return None

    def _apply(
        self,
        source: str | None,
        options: Mapping[str, Any],
        chat: Sequence[Turn],
        tools: Sequence[Tool] | None,
    ) -> str:
        if self._needs_parts:
            chat = [turn | {"content": as_parts(turn["content"])} for turn in chat]
        try:
            text: str = self._hf_tokenizer.apply_chat_template(
                chat, tools=tools, chat_template=source, tokenize=False, **options
            )
        except Exception as error:  # A template is a program, and may raise anything.
            message = f"the chat template refused the messages: {str(error)[:200]!r}"
            raise RequestError("invalid_value", "messages", message) from None
        return text


def _mentions(source: str, name: str) -> bool:
    return re.search(rf"\b{re.escape(name)}\b", source) is not None


def _load_source(setting: str | None, hf_tokenizer: Any) -> str | None:
    """Return the Jinja source of the `chat_template` setting, or else the tokenizer's own."""
    if setting is None:
        own = hf_tokenizer.chat_template
        return own.get("default") if isinstance(own, dict) else own or None
    if os.path.isfile(path := os.path.expanduser(setting)):
        try:
            setting = Path(path).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            message = f"cannot read the chat template {setting} as UTF-8: {error}"
            raise ConfigError(message) from None
    if "{{" not in setting:
        raise ConfigError(f"chat_template {quoted(setting)} is neither a file nor a Jinja template")
    from jinja2 import TemplateSyntaxError

    try:
        hf_tokenizer.apply_chat_template([{"role": "user", "content": ""}], chat_template=setting)
    except TemplateSyntaxError as error:
        raise ConfigError(f"chat_template, line {error.lineno}: {error.message}") from None
    except Exception:  # The template parses, and is free to refuse this trial chat.
        pass
    return setting
