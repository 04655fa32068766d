"""Verifies draft tokens, and commits each sequence's new tokens on every pipeline stage.

Drafts stand in the token history after a sequence's last token, and a token is sampled after each
of them. They are accepted for as long as they equal those samples, so the output is what it would
have been without them.
"""

from functools import partial

from torch import Tensor

from tokenloom.engine.messages import SchedulerOutput
from tokenloom.engine.worker.hooks import DraftRound, Plugins, WorkerContext
from tokenloom.engine.worker.pipeline import PipelineStage
from tokenloom.kernels.data import Batch, Shape


class Verifier:
    """Takes a step's drafts from their proposal to their acceptance.

    Each step calls `prepare_drafts`, then `select_branches`, and then one of the two commits. A
    step that samples nothing calls `draft_next` in place of those two.
    """

    def __init__(self, context: WorkerContext, pipeline: PipelineStage, plugins: Plugins) -> None:
        self._kernels, self._inputs, self._kv = context.kernels, context.inputs, context.kv
        self._history, self._pipeline, self._drafter = context.history, pipeline, plugins.drafter
        self._recurrence = context.forward.recurrence
        self._forking_selectors = plugins.forking_selectors
        self._may_fork = False  # in this step, a sequence may continue from another, as beams do
        self._round: DraftRound | None = None
        self._step: tuple[Batch, Shape] | None = None
        self._next: DraftRound | None = None  # the drafts that a head makes for the next step
        self._next_counts = b""
        self._tree_tokens: list[Tensor] = []  # what `Drafter.sample_tree` returned, if anything

    def compile_kernels(self) -> None:
        """Call the kernel that commits drafts to recurrent states. No step may be waiting."""
        if self._recurrence and (state := self._kv.state):
            self._recurrence.commit(state.states, self._inputs.sequences, self._history)

    def prepare_drafts(self, step: SchedulerOutput, batch: Batch, shape: Shape) -> None:
        """Have the first stage propose drafts, and put them into every stage's token history."""
        history, pipeline, self._step = self._history, self._pipeline, (batch, shape)
        if (counts := step.next_drafts) is None:
            self._next = None
        elif not (self._next and batch.repeats and counts.tobytes() == self._next_counts):
            self._next = DraftRound.from_step(step, counts, history.lengths.device)
            self._next_counts = counts.tobytes()
        if batch.drafts is None:
            self._round = None
            return
        if self._round is None or not batch.repeats:
            self._round = DraftRound.from_step(step, batch.drafts, history.lengths.device)
        if pipeline.is_first:
            self._drafter.propose(self._round, batch)
        if not (pipeline.is_first and pipeline.is_last):
            cells = self._cells(self._round)
            history.tokens[cells] = pipeline.relay_drafts(history.tokens[cells])
        self._drafter.prepare_tree(self._round)

    def select_branches(self) -> None:
        """Reduce each tree of drafts to one chain, once the model has run.

        The stages before the last do so only when the last stage's tokens arrive.
        """
        self._tree_tokens = []
        self._may_fork = any(selector.states for selector in self._forking_selectors)
        if self._round and (tree_tokens := self._drafter.sample_tree(self._round)) is not None:
            self._tree_tokens = [tree_tokens]
            if self._pipeline.is_last:
                self._drafter.select_branch(self._round, tree_tokens)

    def commit(self, tokens: Tensor, sources: Tensor | None) -> None:
        """On the last stage, accept the matching drafts, and send the tokens to the other stages.

        A token that was sampled after a rejected draft is overwritten with `UNUSED_SAMPLE`.
        """
        inputs = self._inputs
        if inputs.has_drafts or sources is not None:  # otherwise the sampler has stored its tokens
            slots = inputs.sample_rows(len(tokens)).slots
            self._store(inputs.sequences, inputs.has_drafts, tokens, slots, sources)
        if self._may_fork and sources is None:
            sources = inputs.sample_rows(len(tokens)).slots
        self.draft_next()
        parts = [tokens, *([] if sources is None else [sources]), *self._tree_tokens]
        if self._next and not self._pipeline.is_first:
            parts.append(self._history.tokens[self._cells(self._next)])
        self._pipeline.send_tokens(parts)

    def draft_next(self) -> None:
        """Let a draft head read the step's hidden states, now that its tokens are final."""
        assert self._step is not None
        self._drafter.follow(*self._step, self._next)

    def commit_later(self) -> None:
        """On the other stages, arrange to commit the tokens just before a step that needs them."""
        inputs, rows = self._inputs, len(self._inputs.sample_slots)
        slots = inputs.sample_rows(rows).slots.clone() if self._may_fork else None
        size = rows * (1 + self._may_fork) + sum(map(len, self._tree_tokens))
        size += int(self._next.counts.sum()) if self._next else 0
        round_ = self._round if self._tree_tokens else None
        step = inputs.sequences.clone(), inputs.has_drafts
        on_arrival = partial(self._commit_received, *step, rows, slots, round_, self._next)
        buffer = self._history.lengths.new_empty(size)
        self._pipeline.expect_tokens(inputs.sample_slots, buffer, on_arrival)

    def _commit_received(
        self,
        sequences: Tensor,
        has_drafts: bool,
        rows: int,
        slots: Tensor | None,
        round_: DraftRound | None,
        next_round: DraftRound | None,
        received: Tensor,
    ) -> None:
        """Commit the tokens that the last stage sent.

        `received` holds the sampled tokens, then any beams' source slots, and then either a tree's
        tokens or a head's next drafts.
        """
        # The clone moves the sources to an aligned address.
        sources = None if slots is None else received[rows : 2 * rows].clone()
        rest = received[rows if slots is None else 2 * rows :]
        if round_:
            self._drafter.select_branch(round_, rest)
        self._store(sequences, has_drafts, received[:rows], slots, sources)
        if next_round:
            self._history.tokens[self._cells(next_round)] = rest

    def _cells(self, round_: DraftRound) -> tuple[Tensor, Tensor]:
        """Return where the token history holds a round's drafts, while their roots have no KV."""
        slots, ahead = round_.draft_offsets
        return slots, self._history.lengths[slots] + ahead

    def _store(
        self,
        sequences: Tensor,
        has_drafts: bool,
        tokens: Tensor,
        slots: Tensor | None,
        sources: Tensor | None,
    ) -> None:
        recurrence, state, kv = self._recurrence, self._kv.state, self._kv
        if slots is not None and sources is not None:
            for table in kv.tables[: len(kv.windows)]:
                self._kernels.fork_sequences(
                    slots, sources, self._history, kv.memory, table, kv.is_uniform
                )
            if recurrence and state:
                recurrence.fork(state.states, slots, sources)
        self._kernels.accept_drafts(sequences, tokens, self._history)
        if has_drafts and recurrence and state:
            recurrence.commit(state.states, sequences, self._history)
