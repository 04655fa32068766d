"""Weights from memory, on a worker: checks named tensors, and writes this rank's slices of them."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.engine.errors import ConfigError, RequestError, quoted
from tokenloom.engine.models.layers.weights import Weights
from tokenloom.engine.models.loading.stored_weights import StoredWeights, calibrated_encoding
from tokenloom.engine.models.loading.weight_buckets import Bucket, TensorInfo, TensorPayload
from tokenloom.engine.models.specs.model import HEAD_WEIGHT, ModelSpec
from tokenloom.engine.payloads import PayloadStore


class _Write(NamedTuple):
    """What one bucket does to this rank."""

    bucket: Bucket
    sources: dict[str, str]  # by the name to load it under, a tensor's name in the bucket
    weights: Weights  # the parameters that it replaces


class TensorUpdater:
    """Replaces parameters in place, and tracks those that no completed update has left valid.

    An update is one or more payloads, and then `end`. All ranks check one before any writes it.
    """

    def __init__(
        self, spec: ModelSpec, weights: Weights, used: set[str], payloads: PayloadStore
    ) -> None:
        """`used` names the tensors that any rank reads."""
        self._spec, self._weights, self._used = spec, weights, used
        self._payloads = payloads.prepare_with(TensorPayload, _fetched)
        self._missing: set[str] = set()
        # Of the update under way: the parameters written, and the checksums of any tied tables.
        self._has_begun = False
        self._written: set[str] = set()
        self._tables: dict[str, int] = {}

    def check(self, number: int, last: bool) -> int:
        """Refuse a payload that does not fit. Return a digest of its names, to compare ranks by."""
        with _refusing():
            writes = self._plan(number, dict(self._tables))
            names = sorted(name for write in writes for name in write.sources)
            if last and not (names or self._has_begun):
                raise ConfigError("there is no tensor among them that the model uses")
        return zlib.crc32(ascii(names).encode())

    def write(self, number: int) -> None:
        """Write a payload. Its parameters count as missing until the update has ended well."""
        self._has_begun = True
        with _refusing():
            for bucket, sources, weights in self._plan(number, self._tables):
                names = {parameter.source.name for parameter in weights.parameters}
                self._missing |= names
                if names:
                    tensors = bucket.read()
                    self._load({name: tensors[source] for name, source in sources.items()}, weights)
                self._written |= names

    def end(self, completed: bool) -> tuple[list[str], bool]:
        """End an update. Return the missing parameters, and whether it has replaced all others."""
        written, self._written, self._tables = self._written, set(), {}
        self._has_begun = False
        if completed:
            self._missing -= written
        return sorted(self._missing), self._required() <= written

    def discard(self) -> list[str]:
        """Count every parameter as missing, and return them."""
        self._missing, self._written = self._required(), set()
        return sorted(self._missing)

    def on_files_loaded(self) -> None:
        self._missing.clear()

    def _required(self) -> set[str]:
        """Return the parameters that a trainer's model has too, which leaves out an MTP head."""
        mtp, zeros = self._spec.mtp_in_use, self._spec.names.zero_suffixes
        names = {parameter.source.name for parameter in self._weights.parameters}
        return {name for name in names if not (name.endswith(zeros) or (mtp and mtp.holds(name)))}

    def _plan(self, number: int, tables: dict[str, int]) -> list[_Write]:
        """Check a payload by its descriptions alone, and add the tables that it has to `tables`."""
        payload = self._payloads.get(number)
        assert payload is not None
        if payload.failure:
            raise ConfigError(payload.failure)
        if (encoding := calibrated_encoding(self._weights)) is not None:
            raise ConfigError(
                f"the running model holds its weights in {encoding.name}, which takes calibration; "
                "quantize the new ones to a folder, or serve the model in 16 bits or FP8"
            )
        writes = []
        for bucket in payload.buckets:
            sources = self._sources(bucket.infos, tables)
            infos = {name: bucket.infos[source] for name, source in sources.items()}
            shapes = {name: torch.empty(info.shape, device="meta") for name, info in infos.items()}
            stored = StoredWeights([shapes], self._spec, None)
            weights = self._weights.only(stored.__contains__)
            stored.check(weights, self._used)
            writes.append(_Write(bucket, sources, weights))
        return writes

    def _sources(self, infos: dict[str, TensorInfo], tables: dict[str, int]) -> dict[str, str]:
        """Check the tensors that the model uses, and return their names by those to load them as.

        The two differ for a head that config.json ties to the embedding. A trainer may give either
        or both, and the running model may hold one table or two.
        """
        spec, mtp, aliases = self._spec, self._spec.mtp_in_use, dict(self._spec.names.aliases)
        embedding, separate = f"{spec.embedding.name}.weight", HEAD_WEIGHT in self._used
        sources = {}
        for name, info in infos.items():
            canonical = spec.names.canonical(name)
            if spec.names.is_ignored(name) and not (mtp and mtp.holds(canonical)):
                continue
            self._check_values(name, canonical, info)
            table = aliases.get(canonical, canonical)
            if not (spec.head.tied and table in (embedding, HEAD_WEIGHT)):
                sources[name] = name
                continue
            tables[table] = info.checksum
            if not separate and len(set(tables.values())) > 1:
                raise ConfigError(
                    f"{HEAD_WEIGHT} differs from the embedding, but the running model holds the "
                    "two as one; start the model from these weights instead"
                )
            sources[table if separate else embedding] = name
            if separate and HEAD_WEIGHT not in tables:
                sources[HEAD_WEIGHT] = name
        return sources

    def _check_values(self, name: str, canonical: str, info: TensorInfo) -> None:
        dtype = self._weights.unquantized.dtype
        if 0 in info.shape:
            raise ConfigError(
                f"{quoted(name)} is empty, as FSDP and DeepSpeed leave a tensor that they have "
                "sharded; gather it first"
            )
        if info.largest is None:
            raise ConfigError(
                f"{quoted(name)} is {info.dtype} {list(info.shape)}; give floats of 16 bits or "
                "more, which an FP8 model quantizes by itself"
            )
        if not info.largest <= torch.finfo(dtype).max:
            shown = str(dtype).removeprefix("torch.")
            raise ConfigError(f"{quoted(name)} has values that are NaN or infinite in {shown}")
        for moe in self._spec.moe_modules:
            stacked, count = canonical.rpartition(".")[0] == moe.experts.name, moe.experts.count
            if stacked and info.shape[:1] != (count,):  # A shard would pass for the first experts.
                raise ConfigError(f"{name} is {list(info.shape)}, but must stack {count} experts")

    def _load(self, tensors: dict[str, Tensor], weights: Weights) -> None:
        on_gpus = all(tensor.is_cuda for tensor in tensors.values())
        if gpu := weights.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        StoredWeights([tensors], self._spec, None).load(weights, threaded=not on_gpus)
        if gpu:  # The caller may change its tensors as soon as it has the answer.
            torch.cuda.synchronize()


def _fetched(payload: TensorPayload) -> TensorPayload:
    for bucket in payload.buckets:
        bucket.fetch()
    return payload


@contextmanager
def _refusing() -> Iterator[None]:
    """Turn any failure into a refusal. What it has spoilt counts as missing, so none is fatal."""
    try:
        yield
    except Exception as error:
        message = f"cannot take these weights: {error}"
        raise RequestError("invalid_value", "weights", message) from None
