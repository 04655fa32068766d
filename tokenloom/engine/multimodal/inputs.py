"""A request's media inputs: validates them, and matches them to the parts of its chat messages.

Nothing is fetched or decoded here. This also defines the form in which the workers get media.
"""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.engine.errors import RequestError, invalid
from tokenloom.engine.messages import Floats, Ints
from tokenloom.engine.models.hf_config import read_json
from tokenloom.engine.python_values import as_array
from tokenloom.engine.request import Request
from tokenloom.engine.validation import (
    checked_object,
    checked_text,
    float_array,
    integer,
    number,
    token_array,
)

MAX_PIXELS = 1 << 27  # of one image or video frame, as stored
MAX_FRAMES = 2048  # sampled from one video
MAX_TENSOR_VALUES = 1 << 30
TYPES = ("image", "video", "audio")
_SOURCES = ("url", "file", "tensor")
_SIZE_OPTIONS = {
    **dict.fromkeys(("width", "height"), integer(1, 1 << 15)),
    **dict.fromkeys(("min_pixels", "max_pixels"), integer(1, MAX_PIXELS)),
}
_FRAME_OPTIONS = {
    "fps": number(0.001, 1000),
    **dict.fromkeys(("min_frames", "max_frames"), integer(1, MAX_FRAMES)),
}
_OPTIONS = {"image": _SIZE_OPTIONS, "video": _SIZE_OPTIONS | _FRAME_OPTIONS, "audio": {}}

NamedEntry = tuple[str, Any]  # a field's name, such as "media[0]", and its unchecked value


@dataclass(frozen=True)
class Preprocess:
    """An item's `preprocess` options. A value of 0 means the model's default."""

    width: int = 0
    height: int = 0
    min_pixels: int = 0
    max_pixels: int = 0
    fps: float = 0
    min_frames: int = 0
    max_frames: int = 0


@dataclass(frozen=True)
class MediaInput:
    """A validated item of `media`, or a media part of a chat message."""

    field: str  # where the request has it, for error messages
    type: str
    source: Any  # a URL, a file's bytes, an array or a Pillow image
    preprocess: Preprocess
    sample_rate: int | None


@dataclass(frozen=True)
class FeaturesInput:
    """A validated item of `media_features`: embeddings that an earlier request returned."""

    field: str
    type: str
    features: Floats
    positions: Ints | None
    token_ids: Ints | None


@dataclass(frozen=True, eq=False)
class Pixels:
    """Resized pixels for the vision encoder, and the values that normalize them."""

    frames: NDArray[np.uint8]  # [frames or tiles, height, width, 3]
    mean: tuple[float, ...]  # per channel, on a scale of 0 to 255
    std: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class ProcessedMedia:
    """One preprocessed image or video, which replaces one placeholder in any prompt."""

    type: str
    data: Pixels | Floats  # the vision encoder's input, or the rows that it made
    token_ids: Ints  # a placeholder for each embedding, and any tokens that the model adds
    positions: Ints | None  # [3, rows], from 0 in each run of placeholders, with M-RoPE
    digest: bytes  # of `data`

    @property
    def nbytes(self) -> int:
        return (self.data.frames if isinstance(self.data, Pixels) else self.data).nbytes


@dataclass(frozen=True, eq=False)
class MediaItem:
    """A preprocessed image or video, and where it is in one prompt."""

    content: ProcessedMedia
    indices: Ints  # the index in the prompt of each of its embeddings
    positions: Ints  # [3, rows]
    key: Hashable | None  # its key in the worker's encoder cache, or None to bypass that

    @property
    def runs(self) -> Ints:
        """Where each run of its embeddings starts and stops in the prompt, as [runs, 2]."""
        starts = np.diff(self.indices, prepend=-2) > 1
        return np.stack([self.indices[starts], self.indices[np.roll(starts, -1)] + 1], axis=1)

    @property
    def tag(self) -> bytes:
        """Everything about the item that affects the KV, for the prefix cache's keys."""
        return self.content.digest + self.indices.tobytes() + self.positions.tobytes()


@dataclass(frozen=True)
class MediaPayload:
    """The part of a `WorkerPayload` that carries a request's images and videos."""

    items: Sequence[MediaItem]


@dataclass(frozen=True)
class PromptTablePayload:
    """The part of a `WorkerPayload` that carries a request's `prompt_table`."""

    table: Floats


def checked_item(field: str, value: Any, default_type: str) -> MediaInput:
    """Validate one item of `media`."""
    item = checked_object(field, value, ("type", *_SOURCES, "preprocess", "sample_rate"))
    kind = _checked_type(field, item.get("type", default_type))
    if len(keys := [name for name in _SOURCES if name in item]) != 1:
        raise media_error(field, "needs one of url, file and tensor")
    source, inner = item[keys[0]], f"{field}.{keys[0]}"
    if "url" in item:
        is_path = isinstance(source, os.PathLike)
        source = checked_text(inner, os.fspath(source) if is_path else source)
    elif "file" in item and not isinstance(source, bytes):
        raise invalid(inner, source, "a file's bytes; in JSON, give a data: URL as url")
    elif "tensor" in item and not (kind == "image" and hasattr(source, "getexif")):  # Pillow's
        source = _checked_array(inner, source)
    if (rate := item.get("sample_rate")) is not None:
        if kind != "audio" or "tensor" not in item:
            message = f"{field}.sample_rate applies only to a tensor of audio"
            raise RequestError("conflict", field, message)
        rate = integer(1000, 768000)(f"{field}.sample_rate", rate)
    options = _checked_preprocess(f"{field}.preprocess", kind, item.get("preprocess", {}))
    return MediaInput(field, kind, source, options, rate)


def checked_features(field: str, value: Any, vocab_size: int, context: int) -> FeaturesInput:
    """Validate one item of `media_features`."""
    item = checked_object(field, value, ("type", "features", "positions", "token_ids"))
    features, positions, ids = float_array(f"{field}.features", item.get("features"), 2), None, None
    if "positions" in item:
        positions = _checked_array(inner := f"{field}.positions", item["positions"])
        if positions.shape != (3, len(features)) or positions.dtype.kind == "f":
            raise invalid(inner, positions.shape, f"integers of shape [3, {len(features)}]")
        for extreme in positions.min(), positions.max():
            integer(0, context - 1)(inner, extreme.item())
        positions = positions.astype(np.int32)
    if "token_ids" in item:
        array = _checked_array(inner := f"{field}.token_ids", item["token_ids"])
        if array.ndim != 1 or array.size > context:
            raise invalid(inner, array.shape, f"a list of at most {context} token ids")
        ids = token_array(inner, array.tolist(), vocab_size)
    kind = _checked_type(field, item.get("type", "image"))
    return FeaturesInput(field, kind, features, positions, ids)


def check_pixels(field: str, width: int, height: int) -> None:
    """Refuse an image or a video frame that is empty or above `MAX_PIXELS`."""
    if not 0 < width * height <= MAX_PIXELS:
        problem = f"has {width} by {height} pixels, and may have 1 to {MAX_PIXELS}"
        raise media_error(field, problem)


def _checked_type(field: str, kind: Any) -> str:
    if not isinstance(kind, str) or kind not in TYPES:
        raise invalid(f"{field}.type", kind, " or ".join(map(repr, TYPES)))
    return kind


def _checked_array(field: str, value: Any) -> np.ndarray:
    array = as_array(value)
    if array.dtype.kind not in "fiu" or not array.ndim or not array.size:
        raise invalid(field, value, "an array of numbers")
    if array.size > MAX_TENSOR_VALUES:
        raise invalid(field, array.shape, f"an array of at most {MAX_TENSOR_VALUES} numbers")
    return array


def _checked_preprocess(field: str, kind: str, value: Any) -> Preprocess:
    checks, values = _OPTIONS[kind], {}
    for name, entry in checked_object(field, value, _OPTIONS["video"]).items():
        if name not in checks:
            raise RequestError("conflict", field, f"{field}.{name} does not apply to {kind}")
        values[name] = checks[name](f"{field}.{name}", entry)
    options, problem = Preprocess(**values), None
    if bool(options.width) != bool(options.height):
        problem = "needs both width and height, or neither"
    elif options.width and (options.min_pixels or options.max_pixels):
        problem = "takes width and height, or min_pixels and max_pixels, but not both"
    elif 0 < options.max_pixels < options.min_pixels or 0 < options.max_frames < options.min_frames:
        problem = "has a minimum that is above its maximum"
    if problem:
        raise RequestError("conflict", field, f"{field} {problem}")
    return options


def has_media(request: Request) -> bool:
    """Return whether a request has any media. It is safe to call before validation."""
    if request.media is not None or request.media_features is not None:
        return True
    for message in request.messages if isinstance(request.messages, list | tuple) else ():
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list | tuple) and any(
            isinstance(part, Mapping) and part.get("type") != "text" for part in content
        ):
            return True
    return False


def collect_chat_media(chat: Any, listed: list[NamedEntry]) -> tuple[list[Any], list[NamedEntry]]:
    """Return a chat's messages with a part for each media item, and those items in prompt order.

    A part that has only a type takes the next of the `listed` items. If the chat has no media
    parts at all, the listed items get parts at the start of the last user message.
    """
    messages, entries, unused = list(chat), [], listed[::-1]
    for index, message in enumerate(messages):
        content = message["content"]
        for at, part in enumerate(content if isinstance(content, list) else ()):
            field = f"messages[{index}].content[{at}]"
            if len(part) == 1 and not unused:
                raise media_error(field, "has no url, and media has no item left for it")
            if part["type"] != "text":
                entries.append(unused.pop() if len(part) == 1 else (field, part))
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if unused and (entries or not users):
        remedy = "give a user's turn a part like {'type': 'image'} for it"
        raise media_error(unused[-1][0], f"has no place in messages: {remedy}")
    if unused:
        last = messages[users[-1]]
        text = {"type": "text", "text": last["content"]}
        messages[users[-1]] = last | {"content": [{"type": None}] * len(listed) + [text]}
    return messages, entries or listed


def strip_chat_media(messages: list[Any], inputs: list[MediaInput | FeaturesInput]) -> list[Any]:
    """Reduce each media part to its item's type, which is all that the chat template sees."""
    unused = inputs[::-1]

    def strip(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] == "text":
            return part
        if part["type"] not in (None, (media := unused.pop()).type):
            problem = f"is {media.type}, but its part in messages is {part['type']}"
            raise media_error(media.field, problem)
        return {"type": media.type}

    return [
        message | {"content": [strip(part) for part in message["content"]]}
        if isinstance(message["content"], list)
        else message
        for message in messages
    ]


def media_error(field: str, problem: str) -> RequestError:
    """Create an `invalid_value` error whose message is the field's name and then `problem`."""
    return RequestError("invalid_value", field, f"{field} {problem}")


def escaped(text: object) -> str:
    """Quote a path or a library's error for a message. It keeps more text than `quoted` does."""
    return ascii(str(text)[:200])


def read_processor_config(folder: Path, section: str, file: str) -> dict[str, Any]:
    """Read a processor's settings: a section of processor_config.json, or else their own file."""
    combined = read_json(path) if (path := folder / "processor_config.json").exists() else {}
    if isinstance(entries := combined.get(section), dict):
        return entries
    return read_json(folder / file) if (folder / file).exists() else {}
