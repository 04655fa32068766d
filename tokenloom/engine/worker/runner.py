"""One step on the device. Nothing here waits for the GPU until the result is asked for."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokenloom.engine.config import Config
from tokenloom.engine.features import build_features
from tokenloom.engine.features.preparations import Preparations
from tokenloom.engine.features.protocols import Feature, Gathered, Logits
from tokenloom.engine.features.toolkit import Toolkit
from tokenloom.engine.frames import Step, StepResult
from tokenloom.engine.models.decoder import Decoder, Probe
from tokenloom.engine.models.spec import ModelSpec
from tokenloom.engine.worker.graphs import Graphs
from tokenloom.engine.worker.host_tier import HostTier
from tokenloom.engine.worker.inputs import Inputs
from tokenloom.engine.worker.kv_store import KVStore
from tokenloom.engine.worker.limits import Limits
from tokenloom.engine.worker.probes import Probes
from tokenloom.engine.worker.sampler import Sampler
from tokenloom.engine.worker.stages import Stages
from tokenloom.kernels.data import AttentionLimits, Batch, Shape
from tokenloom.kernels.interface import Kernels
from tokenloom.kernels.transfer import download
from tokenloom.parallel.meeting import Meeting


@dataclass(slots=True)
class Launched:
    tokens: Tensor | None = None  # on the host, once `ended` has passed
    gathered: list[tuple[str, Gathered]] = field(default_factory=list)
    of_prompts: list[tuple[str, Gathered]] = field(default_factory=list)
    faults: list[tuple[int, str, str]] = field(default_factory=list)
    ended: torch.cuda.Event | None = None

    def result(self) -> StepResult:
        """Any thread may wait here."""
        if self.ended is not None:
            self.ended.synchronize()
        tokens = np.zeros(0, np.int32) if self.tokens is None else self.tokens.numpy()
        extras, of_prompts = (
            [(slot, name, value) for name, read in gathered for slot, value in read()]
            for gathered in (self.gathered, self.of_prompts)
        )
        return StepResult(tokens, extras, of_prompts, self.faults)


class Runner:
    def __init__(
        self,
        config: Config,
        model: Decoder,
        spec: ModelSpec,
        kernels: Kernels,
        limits: Limits,
        meeting: Meeting,
    ) -> None:
        self.model, self.preparations = model, Preparations(meeting.world.samples)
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
        self.hidden = torch.zeros(
            limits.max_num_tokens, spec.hidden_size, dtype=limits.dtype, device=limits.device
        )
        self.host_tier: HostTier | None = None
        self.probes = Probes(limits.device, len(model.windows), meeting.world.tensor_rank == 0)
        self._stream = torch.cuda.current_stream() if limits.device.type == "cuda" else None
        self._inputs = inputs = Inputs(kernels, limits)
        self.stages = Stages(meeting.groups, kernels, inputs.history, self.kv)
        self._sampler = Sampler(kernels, inputs.history)
        tools = Toolkit(
            config, meeting.world, meeting.groups.tensor, kernels, model, spec.vocab_size,
            inputs.history, self.hidden, inputs.shifts, self._sampler.top_p,
        )  # fmt: skip
        self.features = features = build_features(tools, self.preparations)
        self._drawing: list[Feature] = [self._sampler, *features.stages, *features.collectors]
        others = *features.providers, *features.prompt_collectors, *features.choosers
        self._pieces = list(dict.fromkeys([*self._drawing, *others]))

    def launch(self, step: Step) -> Launched:
        launched = Launched()
        self.stages.receive_tokens(step)
        self.apply_changes(step)
        if len(step.slots):
            self._run(step, launched)
        if self.probes.on:
            self.probes.end()
        launched.ended = self._stream.record_event() if self._stream else None
        return launched

    def apply_changes(self, step: Step) -> None:
        if step.leaves:
            for feature in self._pieces:
                if feature.users:
                    feature.leave(step.leaves)
        if step.joins:
            self._inputs.join(step.joins)
            for feature in self._pieces:
                feature.join(step.joins)
        if step.blocks:
            self.kv.assign(step.blocks)
        if self.host_tier:
            self.host_tier.store(step.stores)
            self.host_tier.load(step.loads)
        if step.copies:
            self.kv.copy(step.copies)

    def plan(self, step: Step) -> tuple[Batch, Shape]:
        batch = self._inputs.plan(step, self.kv.host_tables[0])
        return batch, self.attention.plan(batch)

    def _run(self, step: Step, launched: Launched) -> None:
        features, stages, inputs = self.features, self.stages, self._inputs
        batch, shape = self.plan(step)
        for provider in features.providers:
            if provider.users:
                provider.provide(batch)
        stages.receive_hidden(self.hidden, inputs.token_count)
        if probe := self.probes if self.probes.on else None:
            probe.begin(inputs.token_count)
            self._forward(shape, probe)
        else:
            self.forward(shape)
        stages.send_hidden(self.hidden, inputs.token_count)
        launched.of_prompts = [
            (c.name, c.read(batch)) for c in features.prompt_collectors if c.users
        ]
        if not (rows := len(inputs.draw_slots)):
            return
        branching = any(chooser.users for chooser in features.choosers)
        if not stages.is_last:
            stages.expect_tokens(inputs.draw_slots, branching)
            return
        if probe or any(feature.users for feature in self._drawing):
            logits = self._logits(rows, int(batch.lengths.max()))
            if probe:
                probe("logits", logits.values)
            tokens, sources = self._draw(logits, launched)
            if probe:
                probe("sampling", None)
        else:
            tokens, sources = self.plain_draw(rows), None
        stages.share_tokens(inputs.draws(rows).slots if branching else None, tokens, sources)
        launched.tokens = download(tokens)

    def _forward(self, shape: Shape, probe: Probe = lambda *_: None) -> None:
        tokens = self._inputs.gather(shape.tokens)
        attend = partial(self.attention, tokens=tokens, shape=shape)
        self.model.forward(self.hidden[: shape.tokens], tokens, self.kv.layers, attend, probe)

    def _draw(self, logits: Logits, launched: Launched) -> tuple[Tensor, Tensor | None]:
        features = self.features
        observed = [(c.name, c.observe(logits)) for c in features.collectors if c.users]
        for stage in features.stages:
            if stage.users:
                stage.apply(logits)
        drawn = self._sampler.draw(logits, filtered=bool(self._sampler.users))
        chosen = [(c.name, c.choose(logits, drawn)) for c in features.choosers if c.users]
        launched.gathered = chosen + [(name, collect(drawn)) for name, collect in observed]
        launched.faults = logits.faults
        return drawn.tokens, drawn.sources

    def _logits(self, rows: int, longest: int = 0) -> Logits:
        """Only for the tokens that a draw follows."""
        draws = self._inputs.draws(rows)
        hidden = self.hidden.index_select(0, draws.rows)
        return Logits(self.model.logits(hidden), hidden, draws, self._inputs.draw_slots, longest)

    def _plain_draw(self, rows: int) -> Tensor:
        """With no feature in use, the output head and the draw can be one graph."""
        return self._sampler.draw(self._logits(rows), filtered=False).tokens
