"""A model's tokenizer and chat template, through transformers."""

import codecs
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenloom.engine.checkpoint import Checkpoint, read_json
from tokenloom.engine.errors import ConfigError
from tokenloom.engine.models.vision import VisionSpec
from tokenloom.engine.text.template import ChatTemplate

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "vocab.txt")
# Every thread that encodes keeps its own, of up to 8 KiB a word, and never drops one. With the
# library's 10,000, prompts that hold ids or hashes make a replica grow for hours.
_CACHED_WORDS = 256
_NOT_DESCRIBED = (
    "name_or_path",
    "is_local",
    "local_files_only",
    "vocab",
    "merges",
    "post_processor",
)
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
        if resize := getattr(self._backend.model, "_resize_cache", None):
            resize(_CACHED_WORDS)
        self.end_id: int | None = self._wrapper.eos_token_id
        added = self._backend.get_added_tokens_decoder()
        self._added: dict[str, int] = {token.content: id_ for id_, token in added.items()}
        self._special = {id_: token.content for id_, token in added.items() if token.special}
        placeholders = self._take_up_media(checkpoint)
        self.template = ChatTemplate(
            checkpoint.config, self._wrapper, [*self._special.values()], placeholders
        )

    def _take_up_media(self, checkpoint: Checkpoint) -> list[str]:
        """Gives the placeholders. The template that writes them may be the processor's alone."""
        if not isinstance(checkpoint.spec, VisionSpec):
            return []
        folder = checkpoint.tokenizer_folder()
        if (path := folder / "chat_template.json").exists() and not path.with_suffix(
            ".jinja"
        ).exists():
            self._wrapper.chat_template = read_json(path).get("chat_template")
        texts = {id_: text for text, id_ in self._added.items()}
        for kind, id_ in checkpoint.spec.vision.placeholders.items():
            if id_ not in texts:
                raise ConfigError(f"the tokenizer has no added token {id_}, the model's for {kind}")
        return [texts[id_] for id_ in checkpoint.spec.vision.placeholders.values()]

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

    def decode_keeping(self, markers: tuple[str, ...], ids: list[int]) -> str:
        """Skips the special tokens other than `markers`."""
        special = self._special
        return self.decode([t for t in ids if t not in special or special[t] in markers], False)

    def decode_long(self, ids: list[int]) -> str:
        """With special tokens, and without holding the GIL."""
        text: str = self._backend.decode_batch([ids], False)[0]
        return text

    def token_bytes(self, token: int) -> bytes:
        """What the token stands for in the middle of a text. It may be part of a character."""
        text, spelling = self.decode([token], False), self._backend.id_to_token(token) or ""
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        if "\ufffd" in text and all(letter in _BYTE_OF_LETTER for letter in spelling):
            return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        return (spelling.replace("\u2581", " ") if "\u2581" in spelling != text else text).encode()

    def spellings(self, ids: list[int]) -> list[str]:
        """The tokens as the vocabulary writes them."""
        return [self._backend.id_to_token(token) for token in ids]

    def added_id(self, text: str) -> int | None:
        """The added token, special or not, that is exactly this text."""
        return self._added.get(text)

    def backend_json(self) -> str:
        """The text of a tokenizer.json, with the tokens that the other files add."""
        text: str = self._backend.to_str()
        return text

    def description(self) -> dict[str, Any]:
        """As tokenizer_config.json, with the template in use and without this machine's paths."""
        settings = {
            name: value
            for name, value in self._wrapper.init_kwargs.items()
            if not (name.endswith("_file") or name in _NOT_DESCRIBED)
        }
        settings |= self._wrapper.special_tokens_map
        settings["added_tokens_decoder"] = {
            id_: {"content": token.content, "special": token.special}
            for id_, token in self._backend.get_added_tokens_decoder().items()
        }
        settings["tokenizer_class"] = type(self._wrapper).__name__
        settings["chat_template"] = self.template.source
        described: dict[str, Any] = json.loads(json.dumps(settings, default=str))
        return described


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
