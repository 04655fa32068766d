"""Runs a model without its weights, and records what each of its modules is given and returns.

A linear layer returns fixed random numbers, and every other weight is one constant that takes no
memory. So a pass is quick for a model of any size, and what it shows holds for any weights.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tokenloom.engine.models.transformers_backend import transformers_internals as hf

_CONSTANT = 0.75  # neither 0 nor 1, so that no weight goes unnoticed
# By row. A clamp or a threshold shows only on values of its own size.
_MAGNITUDES = torch.tensor([1, 1e4, 1e-2, 4, 30, 300])
_SEQUENCE_LENGTH = 13  # a length that nothing else in a model is likely to have


class Call(NamedTuple):
    """One call of a module. Tensors are copies, since the model may go on to overwrite them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any

    @property
    def input(self) -> Any:
        return self.args[0] if self.args else self.kwargs.get("hidden_states")


class AttentionCall(NamedTuple):
    """One call of the attention interface."""

    module: nn.Module
    qkv: tuple[Tensor, ...]
    window: int | str  # its mask's, with 0 for none, or else what is unusual about the mask
    options: dict[str, Any]
    output: Tensor


@dataclass
class Trace:
    """What happened in one forward pass. `calls` is in the order in which modules returned."""

    positions: Tensor
    poisoned: bool = False
    calls: dict[nn.Module, list[Call]] = field(default_factory=lambda: defaultdict(list))
    attentions: list[AttentionCall] = field(default_factory=list)
    top_k: dict[nn.Module, int] = field(default_factory=dict)  # by experts module
    counts_positions: bool = False  # whether it numbered a sequence's tokens by itself

    def lookups(self) -> list[Tensor]:
        """Return the rows that were asked of each embedding table, such as one of positions."""
        tables = (calls for one, calls in self.calls.items() if isinstance(one, nn.Embedding))
        return [call.input for calls in tables for call in calls if isinstance(call.input, Tensor)]


class Tracer:
    """Takes over a float32 model from `hf.build`. Masks are examined up to `context` tokens."""

    def __init__(self, model: hf.CausalLM, context: int) -> None:
        self._model, self._context = model, context
        self._masks: list[tuple[Tensor, int | str]] = []
        self._inputs: list[tuple[Any, ...]] = []
        self._length = min(_SEQUENCE_LENGTH, context)
        for path, tensor in model.state_dict().items():
            hf.set_tensor(model, path, torch.tensor(_CONSTANT).expand(tensor.shape))
        for path, module in model.named_modules():
            if shape := hf.linear_shape(module):
                module.forward = partial(self._linear, path, shape[0])
            module.register_forward_pre_hook(self._enter, with_kwargs=True)
            module.register_forward_hook(self._leave, with_kwargs=True)
        model.get_input_embeddings().register_forward_hook(self._embed)
        hf.set_attention(model, hf.TRACED)

    def tokens(self, positions: Sequence[int]) -> Trace:
        """Run tokens as a step does: each as a sequence of its own."""
        return self._run(Trace(torch.tensor(positions)[:, None]))

    def sequence(self) -> Trace:
        """Run one sequence as the plain forward pass does, which numbers the tokens itself."""
        return self._run(Trace(torch.arange(self._length)[None]), give_positions=False)

    def poisoned_sequences(self) -> Trace:
        """Run two sequences whose first tokens are NaN. Attention passes none of that on."""
        return self._run(Trace(torch.arange(self._length).repeat(2, 1), poisoned=True))

    def mask(self, mask_function: Callable[..., Tensor], **given: Any) -> Tensor:
        """Stand in for a mask. It is recognized by its identity, so any change to it shows."""
        mask = torch.zeros(given["batch_size"], 1, given["q_length"], given["kv_length"])
        self._masks.append((mask, _window(mask_function, self._context, given.get("local_size"))))
        return mask

    def attend(self, module: nn.Module, qkv: tuple[Tensor, ...], mask: Any, options: Any) -> Tensor:
        query, _, value = qkv
        window = next(
            (found for one, found in self._masks if one is mask and not one.any()),
            "a mask of its own",
        )
        out = self._random(
            "attention", query.transpose(1, 2).flatten(2), query.shape[1] * value.shape[3]
        )
        out = out.unflatten(2, (query.shape[1], -1))
        self._trace.attentions.append(
            AttentionCall(module, _copy(qkv), window, options, out.clone())
        )
        return out

    def run_experts(self, module: nn.Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self._trace.top_k[module] = ids.shape[-1]
        return self._random("experts", x, x.shape[-1]) + 0 * weights.sum(-1, keepdim=True)

    def _run(self, trace: Trace, give_positions: bool = True) -> Trace:
        self._trace, self._masks, positions = trace, [], trace.positions
        ids = 3 + torch.arange(positions.numel()).view_as(positions)
        with torch.no_grad(), hf.handled_by(self), _RangeWatch(trace):
            self._model(**hf.inputs(ids, positions if give_positions else None))
        return trace

    def _embed(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        output = self._random("embedding", output, output.shape[-1])
        if self._trace.poisoned:
            output[:, 0] = torch.nan
        return output

    def _linear(self, path: str, outputs: int, x: Tensor) -> Tensor:
        return self._random(path, x, outputs)

    def _random(self, seed: str, x: Tensor, width: int) -> Tensor:
        """Return a row of random numbers for each row of `x`, or of NaN if that has any."""
        rows = x.shape[:-1].numel()
        generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
        y = torch.randn(rows, width, generator=generator)
        if not self._trace.poisoned:  # An overflow could give NaN too.
            y *= _MAGNITUDES.repeat(rows)[:rows, None]
        return y.view(*x.shape[:-1], width).masked_fill_(x.isnan().any(-1, True), torch.nan)

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._inputs.append((_copy(args), {name: _copy(one) for name, one in kwargs.items()}))

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        args, kwargs = self._inputs.pop()
        self._trace.calls[module].append(Call(args, kwargs, _copy(output)))


class _RangeWatch(TorchFunctionMode):
    """Notices a range as long as the sequence, from which a model would derive positions."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.arange and len(result) == _SEQUENCE_LENGTH:
            self._trace.counts_positions = True
        return result


def _window(
    mask_function: Callable[..., Tensor], context: int, local_size: int | None
) -> int | str:
    """Return the sliding window of a mask, or 0 for none. Describe any other kind of mask."""
    queries = torch.tensor([context - 1, max(context - 2, 0), context // 2, context // 3, 0])
    queries, keys, zero = queries[:, None], torch.ones(1, context).long().cumsum(1) - 1, queries[-1]
    try:
        visible = mask_function(zero, zero, queries, keys).expand(len(queries), context)
    except IndexError:  # It looks tokens up in a tensor of the short input.
        return "a mask that depends on the tokens"
    window = int(visible[0].sum())
    if (visible & (keys > queries)).any():
        return "a mask that is not causal"
    if not window or not torch.equal(visible, (keys <= queries) & (keys > queries - window)):
        if local_size:
            return f"chunked attention, which shows with a max_model_len above {local_size}"
        return "a mask that is neither causal nor a sliding window"
    return window if window < context else 0


def _copy(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_copy, value))
    return value.clone() if isinstance(value, Tensor) else value
