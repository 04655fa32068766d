"""Samples frames from a video. Frames are counted without decoding, and decoded only as needed."""

from collections import deque
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from PIL import Image

from tokenloom.engine.errors import invalid
from tokenloom.engine.messages import Ints
from tokenloom.engine.multimodal.containers import CODEC_OPTIONS, check_duration, open_stream
from tokenloom.engine.multimodal.images import Size, image_from_array
from tokenloom.engine.multimodal.inputs import MediaInput, Preprocess, check_pixels, media_error

MAX_STORED_FRAMES = 1 << 19
# An hour of 1080p. This also counts frames that are decoded only to reach the sampled ones.
MAX_DECODED_PIXELS = 1 << 38
DEFAULT_FPS, DEFAULT_MIN_FRAMES, DEFAULT_MAX_FRAMES = 2.0, 4, 768


class Video(Protocol):
    """A video whose size, frame count and rate are known before any frame is decoded."""

    size: Size  # as stored, before any rotation
    count: int
    fps: float

    def frames(self, indices: Ints) -> Iterator[Image.Image]:
        """Decode the frames at these ascending indices, upright and in RGB."""


def open_video(media: MediaInput, source: bytes | np.ndarray) -> Video:
    """Open a video from a file's bytes, or from an array of frames."""
    if isinstance(source, bytes):
        return _VideoFile(media.field, source)
    return _VideoArray(media.field, source, media.preprocess.fps or DEFAULT_FPS)


def sample_frames(video: Video, options: Preprocess, multiple: int) -> Ints:
    """Return evenly spaced frame indices, rounded as transformers rounds them.

    Their count is rounded down to a multiple of `multiple`, unless that would leave none.
    """
    wanted = _frames_wanted(video, options)
    count = wanted // multiple * multiple or wanted
    return (np.arange(count) * (video.count / count)).astype(np.float32).astype(np.int32)


def sample_frames_to_end(video: Video, options: Preprocess) -> Ints:
    """Return evenly spaced frame indices from the first frame to the last, as Qwen3-VL takes."""
    return np.linspace(0, video.count - 1, _frames_wanted(video, options)).round().astype(np.int32)


def _frames_wanted(video: Video, options: Preprocess) -> int:
    max_frames = options.max_frames or max(DEFAULT_MAX_FRAMES, options.min_frames)
    wanted = int(video.count / video.fps * (options.fps or DEFAULT_FPS) + 1e-9)
    return min(max(wanted, options.min_frames or DEFAULT_MIN_FRAMES), max_frames, video.count)


class _VideoArray:
    """A video that the request gave as a tensor of frames."""

    def __init__(self, field: str, array: np.ndarray, fps: float) -> None:
        if array.ndim != 4:
            raise invalid(f"{field}.tensor", array.shape, "of shape [frames, height, width, 3]")
        self._field, self._array = field, array
        self.size, self.count, self.fps = image_from_array(field, array[0]).size, len(array), fps

    def frames(self, indices: Ints) -> Iterator[Image.Image]:
        return (image_from_array(self._field, self._array[index]) for index in indices)


class _VideoFile:
    """A video in a container, indexed from its packets' headers.

    Packets are numbered in file order, and frames in display order. The two differ with B-frames.
    """

    def __init__(self, field: str, data: bytes) -> None:
        self._field, self._data = field, data
        with open_stream(field, data, "video") as (container, stream):
            self.size = stream.codec_context.width, stream.codec_context.height
            check_pixels(field, *self.size)
            packets = []
            for packet in _packets(container, stream):
                packets.append((packet.pts, packet.is_keyframe, packet.is_discard))
                if len(packets) > MAX_STORED_FRAMES:
                    raise media_error(field, f"is above the limit of {MAX_STORED_FRAMES} frames")
            rate, time_base = stream.average_rate, stream.time_base
        times, is_key, is_hidden = zip(*packets, strict=True) if packets else ((), (), ())
        self._has_pts = None not in times and len(set(times)) == len(times)
        self._times = np.array(times if self._has_pts else range(len(times)), np.int64)
        self._keyframes = keyframes = np.flatnonzero(is_key)
        if not self._has_pts and len(keyframes):  # Frames are then numbered as they are decoded.
            self._times -= keyframes[0]
        shown = np.flatnonzero(np.logical_not(is_hidden))
        if len(keyframes):  # Frames before the first keyframe cannot be decoded.
            shown = shown[self._times[shown] >= self._times[keyframes[0]]]
        if not (len(keyframes) and len(shown)):
            raise media_error(field, "holds no frame")
        self._packet_of_frame, self.count = shown[self._times[shown].argsort()], len(shown)
        self.fps = float(rate or 25)
        if self._has_pts and self.count > 1 and time_base:
            # If the frame rate varies, the header may give the highest instead of the average.
            seconds = int(np.ptp(self._times[shown])) * time_base
            if abs((measured := float((self.count - 1) / seconds)) / self.fps - 1) > 0.05:
                self.fps = measured
        check_duration(field, self.count / self.fps)

    def frames(self, indices: Ints) -> Iterator[Image.Image]:
        wanted = self._packet_of_frame[indices]
        needed = self._needed_packets(wanted)
        if np.count_nonzero(needed) * self.size[0] * self.size[1] > MAX_DECODED_PIXELS:
            problem = f"needs more than {MAX_DECODED_PIXELS} pixels decoded; lower max_frames"
            raise media_error(self._field, problem)
        times, frame = deque(self._times[wanted].tolist()), None
        with open_stream(self._field, self._data, "video") as (container, stream):
            for number, frame in enumerate(_decode(container, stream, needed)):
                shown_at = frame.pts if self._has_pts and frame.pts is not None else number
                while times and times[0] <= shown_at:
                    times.popleft()
                    yield _upright(frame)
            if frame is None or len(times) > 1:  # The last packet need not produce a frame.
                raise ValueError("some frames cannot be decoded")
            yield from (_upright(frame) for _ in times)

    def _needed_packets(self, wanted: np.ndarray) -> np.ndarray:
        """Return a mask of the packets to decode: each wanted one, back to its keyframe."""
        if not self._has_pts:
            return self._times >= 0
        needed = np.zeros(len(self._times), bool)
        keyframes, key_times = self._keyframes, self._times[self._keyframes]
        for last in wanted.tolist():
            # In an open GOP, the nearest keyframe in the file may be shown after this frame.
            before = keyframes[(keyframes <= last) & (key_times <= self._times[last])]
            needed[before.max(initial=keyframes[0]) : last + 1] = True
        return needed


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(stream) if packet.size)


def _decode(container: Any, stream: Any, needed: np.ndarray) -> Iterator[Any]:
    """Decode the packets in the mask `needed`, and flush the decoder before each gap."""
    codec = stream.codec_context
    codec.options, codec.thread_count = codec.options | CODEC_OPTIONS, 2
    codec.thread_type = "AUTO"
    packets, next_needed = _packets(container, stream), np.append(needed[1:], False)
    for packet, is_needed, continues in zip(packets, needed, next_needed, strict=False):
        if is_needed:
            yield from codec.decode(packet)
            if not continues:
                yield from codec.decode(None)
                codec.flush_buffers()


def _upright(frame: Any) -> Image.Image:
    """Convert a frame to an RGB image, and apply the rotation that phones store as metadata."""
    image = Image.fromarray(frame.to_ndarray(format="rgb24"))
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
