"""One step on the device. Nothing here waits for the GPU until the result is asked for."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom.engine.config import Config
from tokenloom.engine.drafting import build_drafter
from tokenloom.engine.drafting.drafter import Bench
from tokenloom.engine.features import build_features
from tokenloom.engine.features.preparations import Preparations
from tokenloom.engine.features.protocols import Feature, Gathered, Logits
from tokenloom.engine.features.toolkit import Toolkit
from tokenloom.engine.frames import Ints, Step, StepResult
from tokenloom.engine.models.decoder import Decoder
from tokenloom.engine.models.spec import ModelSpec
from tokenloom.engine.speculation import MOST_DRAFTED
from tokenloom.engine.worker.encoding import Encoding
from tokenloom.engine.worker.forward import Forward
from tokenloom.engine.worker.graphs import Graphs
from tokenloom.engine.worker.host_tier import HostTier
from tokenloom.engine.worker.inputs import Inputs
from tokenloom.engine.worker.kv_store import KVStore
from tokenloom.engine.worker.limits import Limits
from tokenloom.engine.worker.probes import Probes
from tokenloom.engine.worker.sampler import Sampler
from tokenloom.engine.worker.stages import Stages
from tokenloom.engine.worker.verifier import Verifier
from tokenloom.kernels.codes import UNUSED_DRAW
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
    verified: Ints | None = None  # each draw's slot, if some follow drafts

    def result(self) -> StepResult:
        """Any thread may wait here."""
        if self.ended is not None:
            self.ended.synchronize()
        tokens = np.zeros(0, np.int32) if self.tokens is None else self.tokens.numpy()
        extras, of_prompts = (
            [(slot, name, value) for name, read in gathered for slot, value in read()]
            for gathered in (self.gathered, self.of_prompts)
        )
        if extras and self.verified is not None:
            extras = _of_used_draws(extras, self.verified[tokens != UNUSED_DRAW])
        return StepResult(tokens, extras, of_prompts, self.faults)


def _of_used_draws(extras: list[tuple[int, str, Any]], used: Ints) -> list[tuple[int, str, Any]]:
    counts, seen = Counter(used.tolist()), Counter[tuple[int, str]]()
    kept = []
    for slot, name, value in extras:
        seen[slot, name] += 1
        if seen[slot, name] <= counts[slot]:
            kept.append((slot, name, value))
    return kept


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
        self._inputs = inputs = Inputs(kernels, limits)
        drafts = limits.max_batch_size * config.drafting.tokens if config.drafting else 0
        self.forward = Forward(
            model, spec, kernels, limits, inputs, lambda: self.kv.layers,
            limits.max_batch_size + min(drafts, MOST_DRAFTED),
        )  # fmt: skip
        self.hidden, self.plain_draw = self.forward.hidden, Graphs(self._plain_draw)
        self.host_tier: HostTier | None = None
        self.probes = Probes(limits.device, len(model.windows), meeting.world.tensor_rank == 0)
        self._stream = torch.cuda.current_stream() if limits.device.type == "cuda" else None
        self.stages = Stages(meeting.groups)
        self.encoding = spec.encoder and Encoding(
            model, spec.encoder, kernels, limits, self.forward, self.kv, self.stages
        )
        self._sampler = Sampler(kernels, inputs.history)
        tools = Toolkit(
            config, meeting.world, meeting.groups.tensor, kernels, model, spec.vocab_size,
            inputs.history, self.hidden, inputs.shifts, self._sampler.top_p, spec,
            self.forward.graphs,
        )  # fmt: skip
        self.features = features = build_features(tools, self.preparations)
        self.drafter = build_drafter(Bench(tools, spec, limits, inputs, self.kv, self._sampler))
        self._verifier = Verifier(kernels, inputs, self.kv, self.stages, self.drafter)
        self._drawing: list[Feature] = [self._sampler, *features.stages, *features.choosers]
        self._drawing += features.collectors
        others = *features.providers, *features.prompt_collectors, *features.branchers
        self._pieces = list(dict.fromkeys([*self._drawing, *others]))

    def launch(self, step: Step) -> Launched:
        launched = Launched()
        self.stages.receive_tokens(step)
        self.apply_changes(step)
        if step.joins and self.encoding:
            launched.of_prompts.append((self.encoding.name, self.encoding.run(step.joins)))
        if len(step.slots):
            self._run(step, launched)
        if self.probes.on:
            self.probes.end()
        launched.ended = self._stream.record_event() if self._stream else None
        return launched

    def apply_changes(self, step: Step) -> None:
        for name, arguments in step.calls:
            self.features.calls[name](*arguments)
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
        self.drafter.follow(step)

    def _run(self, step: Step, launched: Launched) -> None:
        features, stages, inputs, verifier = (
            self.features,
            self.stages,
            self._inputs,
            self._verifier,
        )
        batch, shape = self.forward.plan(step, self.kv.host_tables[0])
        for provider in features.providers:
            if provider.users:
                provider.provide(batch)
        verifier.before_model(step, batch)
        stages.receive_hidden(self.hidden, inputs.token_count)
        if probe := self.probes if self.probes.on else None:
            probe.begin(inputs.token_count)
            self.forward.run(shape, probe)
        else:
            self.forward.graphs(shape)
        stages.send_hidden(self.hidden, inputs.token_count)
        launched.of_prompts += [
            (c.name, c.read(batch)) for c in features.prompt_collectors if c.users
        ]
        if not (rows := len(inputs.draw_slots)):
            return
        verifier.after_model()
        branching = any(brancher.users for brancher in features.branchers)
        if not stages.is_last:
            verifier.expect(branching)
            return
        if probe or any(feature.users for feature in self._drawing):
            logits = self._logits(rows, int(batch.lengths.max()))
            if probe:
                probe("logits", logits.values)
            tokens = self._draw(logits, branching, launched)
            if probe:
                probe("sampling", None)
        else:
            verifier.settle(tokens := self.plain_draw(rows), None, branching)
        launched.tokens = download(tokens)
        launched.verified = inputs.draw_slots if inputs.verifies else None

    def _draw(self, logits: Logits, branching: bool, launched: Launched) -> Tensor:
        features = self.features
        observed = [(c.name, c.observe(logits)) for c in features.collectors if c.users]
        for stage in features.stages:
            if stage.users:
                stage.apply(logits)
        drawn = self._sampler.draw(logits, filtered=bool(self._sampler.users))
        chosen = [(c.name, c.choose(logits, drawn)) for c in features.choosers if c.users]
        self._verifier.settle(drawn.tokens, drawn.sources, branching)
        launched.gathered = chosen + [(name, collect(drawn)) for name, collect in observed]
        launched.faults = logits.faults
        return drawn.tokens

    def _logits(self, rows: int, longest: int = 0) -> Logits:
        """Only for the tokens that a draw follows."""
        draws, longest = (
            self._inputs.draws(rows),
            min(longest, self._inputs.history.tokens.shape[1]),
        )
        hidden = self.hidden.index_select(0, draws.rows)
        return Logits(self.model.logits(hidden), hidden, draws, self._inputs.draw_slots, longest)

    def _plain_draw(self, rows: int) -> Tensor:
        """With no feature in use, the output head and the draw can be one graph."""
        return self._sampler.draw(self._logits(rows), filtered=False).tokens
