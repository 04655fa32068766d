"""A model's tokenizer and chat template, through transformers."""

import codecs
import inspect
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenloom.engine.checkpoint import Checkpoint, read_json
from tokenloom.engine.errors import ConfigError, RequestError, quoted
from tokenloom.engine.request import Request
from tokenloom.engine.text.unicode import checked_text

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "vocab.txt")
# Byte-level vocabularies spell a printable byte as itself, and the others as letters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    """Any thread may call it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._wrapper = _load(checkpoint.tokenizer_folder())
        self._backend = self._wrapper.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.end_id: int | None = self._wrapper.eos_token_id
        self._template = _template(checkpoint.config.chat_template, self._wrapper)
        self._reserved = {
            "messages",
            *inspect.signature(self._wrapper.apply_chat_template).parameters,
        }
        added = self._backend.get_added_tokens_decoder().values()
        special = [token.content for token in added if token.special and len(token.content) > 1]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._cut = secrets.token_hex(16)

    def encode(self, pieces: list[str], add_special_tokens: bool) -> list[int]:
        # Only the batch calls release the GIL.
        encode = self._backend.encode_batch_fast
        ids: list[int] = encode(pieces[:1], add_special_tokens=add_special_tokens)[0].ids
        for encoding in encode(pieces[1:], add_special_tokens=False) if len(pieces) > 1 else ():
            ids += encoding.ids
        return ids

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens)
        return text

    def token_bytes(self, token: int) -> bytes:
        """What the token stands for in the middle of a text. It may be part of a character."""
        text, spelling = self.decode([token], False), self._backend.id_to_token(token) or ""
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        if "\ufffd" in text and all(letter in _BYTE_OF_LETTER for letter in spelling):
            return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        return (spelling.replace("\u2581", " ") if "\u2581" in spelling != text else text).encode()

    def render_chat(self, request: Request) -> list[str]:
        """The prompt, cut inside each special token that a user typed, so that it stays text."""
        if self._template is None:
            message = "the model has no chat template: send a prompt, or set chat_template"
            raise RequestError("unsupported", "messages", message)
        continuing = request.continue_final_message
        if continuing and request.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt exclude each other"
            raise RequestError("conflict", "continue_final_message", message)
        variables = request.chat_template_kwargs or {}
        for name in variables:
            if name in self._reserved or not re.search(rf"\b{re.escape(name)}\b", self._template):
                message = f"the chat template has no variable {quoted(name)} to set"
                raise RequestError("invalid_value", "chat_template_kwargs", message)
        messages = [
            {key: self._as_text(value) for key, value in turn.items()}
            if turn["role"] == "user"
            else turn
            for turn in request.messages or ()
        ]
        try:
            text = self._wrapper.apply_chat_template(
                messages,
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=not continuing and request.add_generation_prompt is not False,
                continue_final_message=continuing,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            message = f"the chat template refused the messages: {str(error)[:200]!r}"
            raise RequestError("invalid_value", "messages", message) from None
        return checked_text("messages", text).split(self._cut)

    def _as_text(self, text: str) -> str:
        return self._special.sub(lambda found: found[0][0] + self._cut + found[0][1:], text)


def _load(folder: Path) -> Any:
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        raise ConfigError(f"{folder} has no tokenizer files: name some with the tokenizer setting")
    import transformers

    # AutoTokenizer takes seconds longer to import than the class that many checkpoints name.
    described = folder / "tokenizer_config.json"
    declared = read_json(described).get("tokenizer_class") if described.exists() else None
    generic = declared in ("PreTrainedTokenizerFast", "TokenizersBackend")
    loader = transformers.PreTrainedTokenizerFast if generic else transformers.AutoTokenizer

    try:
        with _without_byte_order_marks(folder) as readable:
            wrapper = loader.from_pretrained(readable, trust_remote_code=False)
        wrapper.backend_tokenizer  # noqa: B018
    except Exception as error:  # its parsers raise plain Exception
        raise ConfigError(f"cannot load the tokenizer in {folder}: {error!r}") from None
    return wrapper


@contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[str]:
    """transformers refuses JSON that has one, and would put a template's into every prompt."""
    with tempfile.TemporaryDirectory() as view:
        for path in folder.iterdir():
            content = path.read_bytes() if path.suffix in (".json", ".jinja") else b""
            if content.startswith(codecs.BOM_UTF8):
                Path(view, path.name).write_bytes(content.removeprefix(codecs.BOM_UTF8))
            else:
                Path(view, path.name).symlink_to(path.resolve())
        yield view


def _template(setting: str | None, wrapper: Any) -> str | None:
    if setting is None:
        return wrapper.get_chat_template() if wrapper.chat_template else None
    if os.path.isfile(setting):
        try:
            setting = Path(setting).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ConfigError(
                f"cannot read the chat template {setting} as UTF-8: {error}"
            ) from None
    if "{{" not in setting:
        raise ConfigError(f"chat_template {quoted(setting)} is neither a file nor a Jinja template")
    from jinja2 import TemplateSyntaxError

    try:
        wrapper.apply_chat_template([{"role": "user", "content": ""}], chat_template=setting)
    except TemplateSyntaxError as error:
        raise ConfigError(f"chat_template, line {error.lineno}: {error.message}") from None
    except Exception:  # it parses, and may refuse what it likes
        pass
    return setting
