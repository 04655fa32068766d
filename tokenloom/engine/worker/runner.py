"""One step on the device. Nothing here waits for the GPU until the result is asked for."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokenloom.engine.features import build_features
from tokenloom.engine.features.protocols import Feature, Gathered, Logits
from tokenloom.engine.frames import Step, StepResult
from tokenloom.engine.models.decoder import Decoder
from tokenloom.engine.models.spec import ModelSpec
from tokenloom.engine.worker.graphs import Graphs
from tokenloom.engine.worker.inputs import Inputs
from tokenloom.engine.worker.kv_store import KVStore
from tokenloom.engine.worker.limits import Limits
from tokenloom.engine.worker.sampler import Sampler
from tokenloom.engine.worker.stages import Stages
from tokenloom.kernels.data import AttentionLimits, Shape
from tokenloom.kernels.interface import Kernels
from tokenloom.kernels.transfer import download
from tokenloom.parallel.meeting import Groups


@dataclass(slots=True)
class Launched:
    tokens: Tensor | None  # on the host, once `ended` has passed
    gathered: list[tuple[str, Gathered]]
    ended: torch.cuda.Event | None

    def result(self) -> StepResult:
        """Any thread may wait here."""
        if self.ended is not None:
            self.ended.synchronize()
        tokens = np.zeros(0, np.int32) if self.tokens is None else self.tokens.numpy()
        extras = [(slot, name, value) for name, read in self.gathered for slot, value in read()]
        return StepResult(tokens, extras)


class Runner:
    def __init__(
        self, model: Decoder, spec: ModelSpec, kernels: Kernels, limits: Limits, groups: Groups
    ) -> None:
        self.kv = KVStore(sorted(set(spec.windows)), model.windows, model.heads, limits)
        self.forward, self.plain_draw = Graphs(self._forward), Graphs(self._plain_draw)
        self.attention = kernels.attention(
            AttentionLimits(
                heads=model.heads,
                block_size=limits.block_size,
                max_sequences=limits.max_batch_size,
                max_tokens=limits.max_num_tokens,
                max_graph_tokens=limits.max_graph_tokens,
                windowed=any(spec.windows),
                peer_heads=tuple(model.group_heads),
            ),
            limits.dtype,
        )
        self._model = model
        self._stream = torch.cuda.current_stream() if limits.device.type == "cuda" else None
        self._inputs = Inputs(kernels, limits)
        self._hidden = torch.zeros(
            limits.max_num_tokens, spec.hidden_size, dtype=limits.dtype, device=limits.device
        )
        self.stages = Stages(groups, self._inputs.history)
        self._sampler = Sampler(kernels, self._inputs.history)
        self._features = features = build_features(kernels, self._inputs.history)
        pieces = self._sampler, *features.providers, *features.stages, *features.collectors
        self._users: dict[Feature, set[int]] = {piece: set() for piece in pieces}  # by slot

    def launch(self, step: Step) -> Launched:
        stages = self.stages
        stages.receive_tokens(step.slots)
        self.apply_changes(step)
        shape = self.plan(step)
        for provider in self._features.providers:
            if self._users[provider]:
                provider.provide(step)
        stages.receive_hidden(self._hidden, self._inputs.token_count)
        self.forward(shape)
        stages.send_hidden(self._hidden, self._inputs.token_count)
        if not len(slots := self._inputs.draw_slots):
            return self._launched(None, [])
        if not stages.is_last:
            stages.expect_tokens(slots)
            return self._launched(None, [])
        tokens, gathered = self._draw(len(slots))
        stages.send_tokens(tokens)
        return self._launched(tokens, gathered)

    def plan(self, step: Step) -> Shape:
        return self.attention.plan(self._inputs.plan(step, self.kv.host_tables[0]))

    def apply_changes(self, step: Step) -> None:
        if step.leaves:
            for slots in self._users.values():
                slots.difference_update(step.leaves)
        if step.joins:
            self._inputs.join(step.joins)
            for feature, slots in self._users.items():
                slots.update(feature.join(step.joins))
        if step.blocks:
            self.kv.assign(step.blocks)
        if step.copies:
            self.kv.copy(step.copies)

    def _forward(self, shape: Shape) -> None:
        tokens = self._inputs.gather(shape.tokens)
        attend = partial(self.attention, tokens=tokens, shape=shape)
        self._model.forward(self._hidden[: shape.tokens], tokens, self.kv.layers, attend)

    def _draw(self, rows: int) -> tuple[Tensor, list[tuple[str, Gathered]]]:
        features, users = self._features, self._users
        if not any(users.values()):
            return self.plain_draw(rows), []
        logits = self._logits(rows)
        observed = [(c.name, c.observe(logits)) for c in features.collectors if users[c]]
        for stage in features.stages:
            if users[stage]:
                stage.apply(logits)
        tokens = self._sampler.draw(logits, filtered=bool(users[self._sampler]))
        return tokens, [(name, collect(tokens)) for name, collect in observed]

    def _logits(self, rows: int) -> Logits:
        """Only for the tokens that a draw follows."""
        draws = self._inputs.draws(rows)
        values = self._model.logits(self._hidden.index_select(0, draws.rows))
        return Logits(values, draws, self._inputs.draw_slots)

    def _plain_draw(self, rows: int) -> Tensor:
        """With no feature in use, the output head and the draw can be one graph."""
        return self._sampler.draw(self._logits(rows), filtered=False)

    def _launched(self, tokens: Tensor | None, gathered: list[tuple[str, Gathered]]) -> Launched:
        tokens = None if tokens is None else download(tokens)
        return Launched(tokens, gathered, self._stream.record_event() if self._stream else None)
