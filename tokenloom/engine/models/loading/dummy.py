"""Random weights for `load_format="dummy"`, with which a shape is timed from its config alone."""

import logging
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom.engine.models.checkpoint import Checkpoint
from tokenloom.engine.models.layers.weights import Parameter, Weights
from tokenloom.engine.models.quantization.base import PackedFormat, WeightSlice, row_chunks
from tokenloom.engine.models.quantization.config import Layout
from tokenloom.engine.models.quantization.stored import packed_format
from tokenloom.engine.models.specs.model import ModelSpec
from tokenloom.kernels.cpu import packed
from tokenloom.kernels.data import Encoding, PackedMatrix

logger = logging.getLogger(__name__)
DEVIATION = 0.02
# With embeddings this large, a token's id decides its experts. That spreads a batch evenly over
# them, which is a decode step's slowest case.
ROUTING_DEVIATION = 100.0
# The scales that give uniformly random codes about the same deviation.
_SCALES = {Encoding.INT4: 2.0**-8, Encoding.INT8: 2.0**-12, Encoding.E2M1: 2.0**-7}
E8M0_SCALE = 127 - 7


class DummyWeights:
    """Stands in for `StoredWeights`. Each layer has the format that config.json names for it."""

    has_mtp = False  # no file holds a head

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        logger.warning(
            "load_format is 'dummy': THE WEIGHTS OF %r ARE RANDOM, and its output means nothing",
            checkpoint.config.model,
        )
        self._spec, self._quantization = checkpoint.spec, checkpoint.quantization
        self._dtype, spec = dtype, checkpoint.spec
        # A head with those large embeddings would drive many logits to its cap. All sequences
        # would then get the same few tokens, and so the same experts.
        saturates = spec.moe_modules and spec.head.tied and spec.head.soft_cap
        self._shrunken_norm = saturates and spec.final_norm and f"{spec.final_norm.name}.weight"

    def resolve_tied_head(self, spec: ModelSpec) -> ModelSpec:
        """Return the spec as it is, since no stored head can contradict it."""
        return spec

    def format_of(self, part: WeightSlice) -> PackedFormat | None:
        """Return the format that a checkpoint with this config would have, or None for 16 bits."""
        layer = part.name.removesuffix(".weight")
        if self._quantization is None or (scheme := self._quantization.scheme_of(layer)) is None:
            return None
        scale_dtype = self._dtype if scheme.layout is Layout.INT else torch.float16
        return packed_format(scheme, scale_dtype, scheme.act_order and scheme.group > 0)

    def share_an_order(self, slices: Sequence[WeightSlice]) -> bool:
        """Return True, since layers that read the same input get the same random order."""
        return True

    def check(self, weights: Weights, elsewhere: set[str]) -> None:
        """Accept any parameter, since there is no file for it to fit."""

    def kv_scales(self, layers: Sequence[int]) -> Tensor | None:
        """Return None, as for a checkpoint without scales for its KV cache."""
        return None

    def load(self, weights: Weights) -> None:
        """Fill every parameter on its device. Ranks that hold one slice get the same values."""
        generator = torch.Generator(weights.device)
        for parameter in weights.parameters:
            if all(parameter.source.ranges):
                generator.manual_seed(zlib.crc32(repr(parameter.source).encode()))
                self._fill(parameter, generator)

    def _fill(self, parameter: Parameter, generator: torch.Generator) -> None:
        part, target, method = parameter
        if isinstance(target, PackedMatrix) and target.encoding in _SCALES:
            _fill_codes(target, generator)
        elif not isinstance(target, Tensor):
            values = torch.empty(*map(len, part.ranges), device=generator.device)
            method.load(target, values.normal_(0, DEVIATION, generator=generator))
        elif part.name == self._shrunken_norm:
            target.fill_(1 / (ROUTING_DEVIATION * self._spec.hidden_size))
        elif target.dim() == 1:
            target.fill_(0 if part.name.endswith("bias") else 1 + part.offset)
        else:
            routes = self._spec.moe_modules and part.name == f"{self._spec.embedding.name}.weight"
            target.normal_(0, ROUTING_DEVIATION if routes else DEVIATION, generator=generator)


def _fill_codes(target: PackedMatrix, generator: torch.Generator) -> None:
    device, codes = generator.device, 1 << target.encoding.bits
    scale = E8M0_SCALE if target.scales.dtype == torch.uint8 else _SCALES[target.encoding]
    order = None
    if target.order is not None:
        order = torch.randperm(target.inputs, generator=torch.Generator().manual_seed(0))
    for rows in row_chunks(*target.shape):
        chunk = target[rows]
        values = torch.empty(chunk.shape, dtype=torch.uint8, device=device)
        packed.pack(
            chunk,
            values.random_(1, codes, generator=generator),  # symmetric about the zero point
            torch.full((), scale, device=device),
            None if target.zeros is None else torch.full((), codes // 2, device=device),
            None if target.row_scales is None else torch.ones((), device=device),
            order,
        )
