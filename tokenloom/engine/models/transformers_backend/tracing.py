"""Runs a model without its weights, and records what each of its modules is given and returns.

A linear layer returns fixed random numbers, and every other weight is one constant that takes no
memory. So a pass is quick for a model of any size, and what it shows holds for any weights.
"""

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
_SEQUENCE_LENGTH = 7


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
    """What happened in one forward pass."""

    positions: Tensor
    poisoned: bool = False
    detailed: bool = False  # whether it has `calls`, which are in the order of their returns
    calls: dict[nn.Module, list[Call]] = field(default_factory=lambda: defaultdict(list))
    attentions: list[AttentionCall] = field(default_factory=list)
    lookups: list[Tensor] = field(default_factory=list)  # in tables, such as one of positions
    top_k: dict[nn.Module, int] = field(default_factory=dict)  # by experts module
    ranges: int = 0  # how many it made that are as long as a traced sequence
    logits: Tensor = field(init=False)


class Tracer:
    """Takes over a float32 model from `hf.build`. Masks are examined up to `context` tokens."""

    def __init__(self, model: hf.CausalLM, context: int) -> None:
        self._model, self._context = model, context
        self._masks: list[tuple[Tensor, int | str]] = []
        self._inputs: list[tuple[Any, ...]] = []
        self._noise: dict[int, Tensor] = {}  # by size; each module reads from its own offset
        self._offsets = {module: index for index, module in enumerate(model.modules())}
        self._length = min(_SEQUENCE_LENGTH, context)
        for path, tensor in model.state_dict().items():
            hf.set_tensor(model, path, torch.tensor(_CONSTANT).expand(tensor.shape))
        for module in model.modules():
            if shape := hf.linear_shape(module):
                module.forward = partial(self._random, module, shape[0])
            module.register_forward_pre_hook(self._enter, with_kwargs=True)
            module.register_forward_hook(self._leave, with_kwargs=True)
        model.get_input_embeddings().register_forward_hook(self._embed)
        hf.set_attention(model, hf.TRACED)

    def tokens(self, positions: Sequence[int], detailed: bool = False) -> Trace:
        """Run tokens as a step does: each as a sequence of its own."""
        return self._run(Trace(torch.tensor(positions)[:, None], detailed=detailed))

    def sequence(self) -> Trace:
        """Run one sequence as the plain forward pass does, which numbers the tokens itself."""
        return self._run(Trace(torch.arange(self._length)[None]), give_positions=False)

    def poisoned_sequences(self) -> Trace:
        """Run two sequences whose first tokens are NaN. Attention passes none of that on."""
        return self._run(Trace(torch.arange(self._length).repeat(2, 1), poisoned=True))

    def mask(self, mask_function: Callable[..., Tensor], **given: Any) -> Tensor:
        """Stand in for a mask. Attention must get this very tensor, unchanged."""
        mask = torch.zeros(given["batch_size"], 1, given["q_length"], given["kv_length"])
        self._masks.append((mask, _window(mask_function, self._context, given.get("local_size"))))
        return mask

    def attend(self, module: nn.Module, qkv: tuple[Tensor, ...], mask: Any, options: Any) -> Tensor:
        query, _, value = qkv
        windows = (window for one, window in self._masks if one is mask and not one.any())
        heads, rows = query.shape[1], query.transpose(1, 2).flatten(2)
        out = self._random(module, heads * value.shape[3], rows)
        out = out.view(*rows.shape[:2], heads, -1)
        window = next(windows, "a mask of its own")
        self._trace.attentions.append(
            AttentionCall(module, _copy(qkv), window, options, _copy(out))
        )
        return out

    def run_experts(self, module: nn.Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self._trace.top_k[module] = ids.shape[-1]
        return self._random(module, x.shape[-1], torch.cat([x, weights], -1))

    def _run(self, trace: Trace, give_positions: bool = True) -> Trace:
        self._trace, self._masks, positions = trace, [], trace.positions
        ids = 3 + torch.arange(positions.numel()).view_as(positions)
        with torch.no_grad(), hf.handled_by(self), _RangeWatch(trace):
            trace.logits = self._model(
                **hf.inputs(ids, positions if give_positions else None)
            ).logits
        self._trace = Trace(positions)  # The hooks keep this object until a garbage collection.
        self._noise.clear()
        return trace

    def _embed(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        output = self._random(module, output.shape[-1], output)
        if self._trace.poisoned:
            output[:, 0] = torch.nan
        return output

    def _random(self, module: nn.Module, width: int, x: Tensor) -> Tensor:
        """Return a row of random numbers for each row of `x`, or of NaN if that has any."""
        rows = x.shape[:-1].numel()
        if (size := rows * width) not in self._noise:
            generator = torch.Generator().manual_seed(0)
            self._noise[size] = torch.randn(size + len(self._offsets), generator=generator)
        noise = self._noise[size].narrow(0, self._offsets[module], size)
        if self._trace.poisoned:  # Its values stay small, since an overflow could give NaN too.
            factors = torch.where(x.sum(-1).isnan(), torch.nan, 1.0)
        else:
            factors = _MAGNITUDES.repeat(rows)[:rows]
        return (noise.view(rows, width) * factors.reshape(rows, 1)).view(*x.shape[:-1], width)

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(module, nn.Embedding):
            self._trace.lookups += [one for one in args[:1] if isinstance(one, Tensor)]
        if self._trace.detailed:
            self._inputs.append((_copy(args), {name: _copy(one) for name, one in kwargs.items()}))

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._trace.detailed:
            args, kwargs = self._inputs.pop()
            self._trace.calls[module].append(Call(args, kwargs, _copy(output)))


class _RangeWatch(TorchFunctionMode):
    """Counts the ranges as long as the sequence, from which a model could derive positions."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.arange and len(result) == _SEQUENCE_LENGTH:
            self._trace.ranges += 1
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
