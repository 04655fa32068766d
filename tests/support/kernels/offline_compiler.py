"""Compiles the Triton kernels for any card, with or without a GPU.

    python -m tests.support.kernels.offline_compiler CAPABILITY CASE...

Each case calls the kernels as a model would, on tensors that have no memory, so the tiles are the
ones that the card would get. It prints a line of JSON for each variant that is compiled. It needs a
process of its own, since the tests' Triton may be the interpreter.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from tokenloom.kernels.cpu import packed
from tokenloom.kernels.data import (
    FP8,
    Activation,
    AdapterLimits,
    AttentionLimits,
    BeamSearches,
    Clamp,
    Encoding,
    ExpertWeights,
    Heads,
    History,
    LayerCache,
    LoraLayer,
    Norm,
    RopeArgs,
    Router,
    SampleRows,
    ScaledMatrix,
    Shape,
    ShardedNorm,
    Tokens,
)
from tokenloom.kernels.latent import LatentArgs, LatentHeads
from tokenloom.kernels.recurrent import (
    RecurrentHeads,
    RecurrentLimits,
    RecurrentStates,
    RecurrentWeights,
)


class Card(NamedTuple):
    multiprocessors: int
    shared_memory: int  # the most bytes that one program can have


CARDS = {  # by compute capability
    80: Card(108, 163 << 10),  # A100
    86: Card(72, 99 << 10),  # A10
    89: Card(142, 99 << 10),  # L40S
    90: Card(132, 227 << 10),  # H100
    100: Card(148, 227 << 10),  # B200
    120: Card(170, 99 << 10),  # RTX 5090
}
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}  # float16 has the sizes of bfloat16
PACKED_SCHEMES = {  # the encoding, the group, the type of the scales, and the options
    "int4": (Encoding.INT4, 128, torch.float16, {"zeros": True}),
    "int8": (Encoding.INT8, 32, torch.bfloat16, {}),
    "mxfp4": (Encoding.E2M1, 32, torch.uint8, {}),
    "nvfp4": (Encoding.E2M1, 16, FP8, {"row_scales": True}),
    "e4m3": (Encoding.E4M3, 128, torch.float32, {"fp8_inputs": True, "square_blocks": True}),
}
VOCAB = 151936
META = torch.device("meta")
empty = partial(torch.empty, device=META)
ints = partial(empty, dtype=torch.int32)
longs = partial(empty, dtype=torch.int64)


def attention(kernels, dtype, heads, phases, fp8=False, window=0, cross=False, block_size=64):
    """`cross` has the lengths and the bias of T5. A window comes with a checkpoint's scales."""
    limits = AttentionLimits(heads, block_size, 1024, 8192, 512, bool(window), fp8=fp8)
    cache = LayerCache(
        *empty(2, 8, heads.kv, block_size, heads.dim, dtype=FP8 if fp8 else dtype),
        table=ints(1024, 128),
        window=window,
        lengths=ints(1024) if cross else None,
        bias=empty(heads.query, 257) if cross else None,
        scales=empty(2) if fp8 and window else None,
    )
    tokens, norm = Tokens(*ints(5, 64)), Norm(empty(heads.dim, dtype=dtype), None, 1e-6)
    attend = kernels.attention(limits, dtype)
    shapes = {
        "prefill": [Shape(64, prefill_items=1)],
        "shared": [] if window else [Shape(64, shared_items=1)],
        "decode": [Shape(64, programs // heads.kv) for programs in (64, 1024, 8192)],
        "mixed": [Shape(64, 64, 1)],
        "single_token": [Shape(1, 1), Shape(4, 1, lone_drafts=True)],
    }
    for shape in (shape for phase in phases for shape in shapes[phase]):
        qkv = empty(shape.tokens, heads.query_width + 2 * heads.kv * heads.dim, dtype=dtype)
        if shape.tokens == 1 or shape.lone_drafts:
            attend(qkv, cache, tokens, shape, RopeArgs(empty(64, heads.dim), (norm, norm)))
        else:
            attend(qkv[:, : heads.query_width], cache, tokens, shape)


def latent_attention(kernels, dtype, heads):
    attend = kernels.attention(AttentionLimits(heads, 64, 1024, 8192, 512, False), dtype)
    values, width = partial(empty, dtype=dtype), heads.latent_dim + heads.rope_dim
    cache = LayerCache(*values(2, 8, 1, 64, width // 2), table=ints(1024, 128), window=0)
    norm = Norm(values(heads.latent_dim), None, 1e-6)
    up = values(heads.query, heads.content_dim + heads.value_dim, heads.latent_dim)
    for shape in Shape(1, 1), Shape(64, 64, shared_items=1), Shape(8192, prefill_items=1):
        compressed, x = values(shape.tokens, width), values(shape.tokens, heads.query_width)
        args = LatentArgs(
            empty(64, heads.rope_dim), compressed=compressed, norm=norm, up=up, interleaved=True
        )
        with kernels.compiling():  # which includes the passes of long prompts
            attend(x, cache, Tokens(*ints(5, 64)), shape, args)


def attention_options(kernels, dtype, heads, fp8=False, window=0):
    """Gates that lie apart if the heads have them, and otherwise sinks and scaled queries."""
    limits = AttentionLimits(heads, 64, 1024, 8192, 512, bool(window), fp8=fp8)
    store = empty(2, 8, heads.kv, 64, heads.dim, dtype=FP8 if fp8 else dtype)
    sinks, scales = (None, None) if heads.gated else (empty(heads.query), empty(64, 1))
    cache = LayerCache(*store, ints(1024, 128), window, sinks=sinks)
    attend = kernels.attention(limits, dtype)
    rope = RopeArgs(empty(64, heads.dim), query_scales=scales)
    for shape in Shape(1, 1), Shape(64, 8, prefill_items=1), Shape(64, 1024):
        qkv = empty(shape.tokens, heads.query_width + 2 * heads.kv * heads.dim, dtype=dtype)
        attend(qkv, cache, Tokens(*ints(5, 64)), shape, rope)


def gemma_attention(kernels, dtype, heads, fp8=False):
    """Local layers see ahead in images. Global ones take their keys as values, or another's KV."""
    wide, limits = heads.dim > 256, AttentionLimits(heads, 64, 1024, 8192, 512, True, fp8=fp8)
    store = empty(2, 8, heads.kv, 64, heads.dim, dtype=FP8 if fp8 else dtype)
    cache = LayerCache(
        *store, ints(1024, 128), 0 if wide else 1024, ahead=None if wide else ints(64)
    )
    attend, norm = kernels.attention(limits, dtype), Norm(empty(heads.dim, dtype=dtype), None, 1e-6)
    rope = RopeArgs(empty(64, 128 if wide else 256), (norm, norm), None, wide, value_norm=True)
    for parts, shape in product((1, 0) if wide else (2,), (Shape(1, 1), Shape(64, 8, 1))):
        qkv = empty(shape.tokens, (heads.query + parts * heads.kv) * heads.dim, dtype=dtype)
        attend(qkv, cache, Tokens(*ints(5, 64)), shape, replace(rope, kv_parts=parts))


def gemma_experts(kernels, dtype, count=128, width=2816, inner=704):
    values = partial(empty, dtype=dtype)
    norm = Norm(values(width), None, 1e-6, sum_scale=values(1))
    options = {"logit_scale": width**-0.5, "norm": norm, "expert_scales": empty(count)}
    router = Router(values(count, width), count, 8, True, **options)
    stacks = values(count * 2 * inner, width), values(count * width, inner)
    weights = ExpertWeights(router, *stacks, range(count), Activation.GEGLU)
    for tokens in 1, 32, 256, 512, 8192:
        x, hidden = values(2, tokens, width)
        kernels.fused_moe(x, None, weights, ints(1), False, hidden)
        kernels.normalize(x, norm, hidden)


def recurrence(kernels, dtype, heads):
    recur = kernels.recurrence(RecurrentLimits(heads, 24, 256, 8192, 256), dtype)
    memory = empty(256, 24 * heads.state_bytes(dtype), dtype=torch.uint8)
    states, values = RecurrentStates.view(memory, heads, 24, dtype), partial(empty, dtype=dtype)
    bias, skip = (None, None) if heads.delta_rule else (values(heads.channels), empty(heads.value))
    conv, norm = values(heads.channels, heads.conv_width), Norm(values(heads.widths[2]), None, 1e-6)
    weights = RecurrentWeights(conv, bias, empty(heads.value), empty(heads.value), skip, norm)
    width = heads.channels + heads.widths[2]
    for shape in Shape(1), Shape(32), Shape(256), Shape(8192, prefill_items=8):
        x, gates = values(shape.tokens, width + 2 * heads.value).tensor_split([width], 1)
        recur(x, gates, weights, states.layer(0), Tokens(*ints(5, 64)), shape)
    recur.commit(states, ints(16, 5), History(ints(64, 4096), ints(64)))
    recur.fork(states, ints(16), ints(16))


def linears(kernels, dtype, width, inner, fp8=False):
    gain = empty(width, dtype=dtype)
    rms, layer_norm = Norm(gain, None, 1e-6), Norm(gain, gain, 1e-6)

    def weight(outputs, inputs):
        values = empty(outputs, inputs, dtype=FP8 if fp8 else dtype)
        return ScaledMatrix(values, empty(outputs)) if fp8 else values

    for rows in 1, 8, 16, 32, 64, 128, 256, 512, 1024, 8192:
        x, bias = empty(rows, width, dtype=dtype), empty(inner, dtype=dtype)
        kernels.linear(x, weight(width * 3 // 2, width), norm=rms)
        kernels.linear(x, weight(2 * inner, width), norm=rms, activation=Activation.SWIGLU)
        kernels.linear(x, weight(inner, width), bias, norm=layer_norm, activation=Activation.GELU)
        kernels.linear(empty(rows, inner, dtype=dtype), weight(width, inner), gain, residual=x)
        kernels.linear(x, empty(VOCAB, width, dtype=dtype), norm=rms, dtype=torch.float32)


def packed_linears(kernels, dtype, scheme, width=4096, inner=14336):
    encoding, group, scale_dtype, options = PACKED_SCHEMES[scheme]
    norm = Norm(empty(width, dtype=dtype), None, 1e-6)
    up, down = (
        packed.empty(*shape, encoding, group, scale_dtype, META, **options)
        for shape in ((2 * inner, width), (width, inner))
    )
    for rows in 1, 8, 32, 64, 128, 256, 8192:
        x = empty(rows, width, dtype=dtype)
        kernels.linear(x, up, norm=norm, activation=Activation.SWIGLU)
        kernels.linear(empty(rows, inner, dtype=dtype), down, residual=x)


def experts(
    kernels, dtype, count, active, width, inner, scheme=None, ranks=1, sigmoid=False, clamp=None
):
    """`scheme` is one of `PACKED_SCHEMES`, "act-order", or "fp8" for a scale in each row.

    With `sigmoid`, it has groups, a shared expert and no gates. With `clamp`, it has biases.
    """
    held, shared = range(count // ranks), int(sigmoid)

    def stack(outputs, inputs):
        rows = (shared + len(held)) * outputs
        if scheme is None:
            return empty(rows, inputs, dtype=dtype)
        if scheme == "fp8":
            return ScaledMatrix(empty(rows, inputs, dtype=FP8), empty(rows))
        if scheme == "act-order":
            matrix = packed.empty(rows, inputs, Encoding.INT4, 32, torch.float16, META, zeros=True)
            return replace(matrix, order=ints(len(held), inputs))
        *layout, options = PACKED_SCHEMES[scheme]
        return packed.empty(rows, inputs, *layout, META, **options)

    router = Router(empty(count, width, dtype=dtype), count, active, True)
    if sigmoid:
        router = Router(empty(count, width), count, active, True, True, empty(count), 8, 4, 2.5)
    activation = Activation.RELU_SQUARED if sigmoid else Activation.SWIGLU
    up, down = stack((1 + activation.gated) * inner, width), stack(width, inner)
    weights = ExpertWeights(router, up, down, held, activation, shared, 0, ranks)
    if clamp:
        up_bias, down_bias = (empty(stack.shape[0], dtype=dtype) for stack in (up, down))
        router = replace(router, logit_bias=empty(count))
        weights = replace(weights, router=router, up_bias=up_bias, down_bias=down_bias, clamp=clamp)
    norm = Norm(empty(width, dtype=dtype), None, 1e-6)
    for tokens in 1, *(load * count // active for load in (4, 16, 32, 256, 1024)):
        kernels.fused_moe(empty(tokens, width, dtype=dtype), norm, weights, ints(1), True)


def adapters(kernels, dtype, width=4096, inner=14336):
    adapted = kernels.adapters(AdapterLimits(8, 1 << 20, 7, 64, 8192), dtype)
    sites = {(width, 1024, 1024): Activation.NONE, (inner, inner): Activation.SWIGLU}
    sites[2 * width, width, 32, 32] = Activation.NONE  # Gated DeltaNet's projections
    for rows, (widths, activation) in product((1, 128, 8192), sites.items()):
        x, weight = empty(rows, width, dtype=dtype), empty(sum(widths), width, dtype=dtype)
        adapted.linear(LoraLayer(0, width, widths), x, weight, activation=activation)


def tokens_and_sampling(kernels):
    history, sample_rows, logits = (
        History(ints(64, 4096), ints(64)),
        SampleRows(*ints(3, 16)),
        empty(16, VOCAB),
    )
    rows, settings, half = ints(16), empty(64, 4), partial(empty, dtype=torch.bfloat16)
    kernels.gather_tokens(ints(16, 5), ints(64), history, Tokens(*ints(5, 64)), sample_rows)
    kernels.embed(rows, half(VOCAB, 4096), 0, VOCAB, half(16, 4096))
    norms = ShardedNorm(half(1536), 1e-6, 1 / 6144), ShardedNorm(half(256), 1e-6, 1 / 1024)
    kernels.normalize_projections(half(16, 2048), norms, lambda means: None)
    kernels.apply_penalties(logits, sample_rows, history, settings)
    kernels.apply_token_bitmask(logits, longs(16), ints(16, VOCAB // 32))
    for cutoffs in None, kernels.cutoffs(logits, sample_rows, settings):
        kernels.sample(logits, sample_rows, history, settings, ints(64, 2), cutoffs)
    searches = BeamSearches(*longs(3, 4, 4), longs(4), longs(4, 2), empty(4))
    kernels.select_beams(empty(16, 8), longs(16, 8), searches, empty(64, 2), rows, rows)
    for uniform in True, False:
        kv = half(32, 2, 8, 8, 64, 128)
        kernels.fork_sequences(rows, rows, history, kv, ints(64, 64), uniform)
    kernels.propose_ngrams(rows, rows, history, 3, VOCAB)
    kernels.start_drafts(ints(3, 16), history, rows, half(64, 4096), ints(4, 64))
    kernels.accept_drafts(ints(16, 5), rows, history)


def invariant(kernels, case):
    """Runs a case on the kernels of `deterministic`."""
    own = as_invariant(kernels)
    own.log_softmax(empty(16, VOCAB))
    case(own)


def as_invariant(kernels):
    from tokenloom.kernels.gpu.invariant import InvariantTritonKernels

    own = InvariantTritonKernels(META, VOCAB, kernels.gpu.hardware)
    own.gpu.launch = kernels.gpu.launch
    return own


def _cases():
    """By name. Those with "fp8" in theirs need compute capability 8.9."""
    cases = {"sampling": tokens_and_sampling}
    for name, dtype in DTYPES.items():
        attentions = {
            "64": {"heads": Heads(12, 12, 64)},
            "80-window": {"heads": Heads(8, 2, 80), "window": 512, "block_size": 16},
            "128": {"heads": Heads(32, 8, 128)},
            "128-group64": {"heads": Heads(64, 1, 128)},
            "128-cross": {"heads": Heads(32, 32, 128), "cross": True},
            "256": {"heads": Heads(16, 1, 256)},
            "256-gated": {"heads": Heads(16, 4, 256, gated=True)},
            "256-window": {"heads": Heads(16, 8, 256), "window": 1024},
        }
        for (kind, options), fp8 in product(attentions.items(), ("", "-fp8")):
            attend = partial(attention, dtype=dtype, fp8=bool(fp8), **options)
            cases[f"prefill-{kind}-{name}{fp8}"] = partial(
                attend, phases=["prefill", "shared", "mixed"]
            )
            cases[f"decode-{kind}-{name}{fp8}"] = partial(attend, phases=["decode", "single_token"])
        for count, dim, value_dim in (20, 256, 256), (16, 192, 128):  # GLM; DeepSeek at tp 8
            heads = LatentHeads(count, 1, dim, latent_dim=512, rope_dim=64, value_dim=value_dim)
            cases[f"latent-{count}-{name}"] = partial(latent_attention, dtype=dtype, heads=heads)
        for heads, fp8 in product((Heads(16, 8, 256), Heads(16, 2, 512)), ("", "-fp8")):
            cases[f"gemma-{heads.dim}-{name}{fp8}"] = partial(
                gemma_attention, dtype=dtype, heads=heads, fp8=bool(fp8)
            )
        cases[f"gemma-experts-{name}"] = partial(gemma_experts, dtype=dtype)
        sinks = partial(attention_options, dtype=dtype, heads=Heads(64, 8, 64))
        cases[f"sinks-{name}"], cases[f"sinks-{name}-fp8"] = sinks, partial(sinks, fp8=True)
        cases[f"sinks-window-{name}"] = partial(sinks, window=128)
        apart = Heads(32, 2, 128, gated=True, gates_apart=True)
        cases[f"gates-apart-{name}"] = partial(sinks, heads=apart, window=2048)
        for kind, heads in {
            "deltanet": RecurrentHeads(16, 32, 128, 128, 4, delta_rule=True),
            "mamba": RecurrentHeads(8, 64, 128, 64, 4, delta_rule=False),
        }.items():
            cases[f"{kind}-{name}"] = partial(recurrence, dtype=dtype, heads=heads)
        sizes = (576, 1536), (1024, 3072), (2048, 8192), (4096, 14336), (8192, 28672)
        for (width, inner), fp8 in product(sizes, ("", "-fp8")):
            cases[f"linear-{width}-{name}{fp8}"] = partial(
                linears, dtype=dtype, width=width, inner=inner, fp8=bool(fp8)
            )
        for count, active, width, inner in (128, 8, 2048, 768), (8, 2, 4096, 14336):
            cases[f"experts-{count}-{name}"] = partial(
                experts, dtype=dtype, count=count, active=active, width=width, inner=inner
            )
        qwen3 = partial(experts, dtype=dtype, count=128, active=8, width=2048, inner=768)
        gpt_oss = partial(qwen3, count=32, active=4, width=2880, inner=2880, clamp=Clamp(7.0, 1.7))
        cases[f"experts-clamped-{name}"] = gpt_oss
        cases[f"experts-clamped-mxfp4-{name}"] = partial(gpt_oss, scheme="mxfp4")
        cases[f"experts-parallel-{name}"] = partial(qwen3, ranks=4)
        cases[f"experts-sigmoid-{name}"] = partial(
            qwen3, count=512, width=2688, inner=1856, scheme="nvfp4", sigmoid=True
        )
        for scheme in *PACKED_SCHEMES, "act-order", "fp8":
            cases[f"experts-{scheme}-{name}"] = partial(qwen3, scheme=scheme)
        for scheme in PACKED_SCHEMES:
            cases[f"packed-{scheme}-{name}"] = partial(packed_linears, dtype=dtype, scheme=scheme)
        cases[f"adapters-{name}"] = partial(adapters, dtype=dtype)
    covered = (
        r"(prefill|decode)-(?!.*cross)|gemma|sinks|linear-(576|4096)|packed|adapters|experts-128"
    )
    for name in [name for name in cases if re.match(covered, name)]:
        cases[f"invariant-{name}"] = partial(invariant, case=cases[name])
    return cases


CASES = _cases()


def kernels_for_card(capability, launch):
    """Kernels whose launches go to `launch(kernel, arguments, constants)`."""
    from tokenloom.kernels.gpu import TritonKernels
    from tokenloom.kernels.gpu.device import Hardware

    hardware = Hardware.with_capability(capability // 10, CARDS[capability].multiprocessors)
    kernels = TritonKernels(META, VOCAB, hardware)
    kernels.gpu.launch = lambda kernel, grid, *args, **constants: launch(kernel, args, constants)
    return kernels


def compile_for(capability, *cases):
    """What was compiled, as `_describe` gives it."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", __name__, str(capability), *cases]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-6000:]
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


class _Driver:
    """All that Triton asks of a driver in order to compile."""

    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def _leaves_registers_in_flight(ttgir):
    """Whether a loop's step loads while a matmul may still read its left operand from registers."""
    for block in ttgir.split("scf.yield")[:-1]:
        before, *dots = re.split(r"warp_group_dot %.*dot_op.*", block.rpartition("scf.for")[2])
        waits_first = "wgmma.wait_group" in before.partition("local_load")[0]
        if dots and "pendings = 0" not in dots[-1] and not waits_first:
            return True
    return False


def _describe(compiled):
    from triton import knobs

    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "shared_memory": compiled.metadata.shared,
        "tensor_memory": getattr(compiled.metadata, "tmem_size", None) or 0,  # columns
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "async_copies": len(re.findall(r"cp\.async\.c[ag]", ptx)),
        "tma_copies": ptx.count("cp.async.bulk.tensor"),
        "registers_in_flight": _leaves_registers_in_flight(compiled.asm["ttgir"]),
    }


def main(capability, *cases):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    driver.set_active(_Driver(GPUTarget("cuda", int(capability), 32)))
    seen = set()

    def build(case, kernel, arguments, constants):
        compiled = kernel.warmup(*arguments, grid=(1,), **constants, enable_fp_fusion=True)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            tile = {
                name: value for name, value in constants.items() if name.startswith(("TILE", "num"))
            }
            print(json.dumps({"case": case, **_describe(compiled), "tile": tile}), flush=True)

    for case in cases:
        CASES[case](kernels_for_card(int(capability), partial(build, case)))


if __name__ == "__main__":
    main(*sys.argv[1:])
