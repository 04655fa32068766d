from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from tests.support.fp8 import rounded_along
from tests.support.triton_kernels import DEVICE, HALF, assert_near, ints, randn, triton_kernels
from tokenloom.kernels.cpu import TorchKernels, fp8, packed
from tokenloom.kernels.data import FP8, Encoding, ExpertWeights, Norm, Router
from tokenloom.kernels.gpu import experts
from tokenloom.kernels.gpu.experts import floats
from tokenloom.kernels.gpu.linear.elementwise import quantize

SHAPES = {  # experts, active, hidden, inner
    "ragged": (6, 3, 136, 40),
    "even": (4, 2, 128, 64),
    "blocks": (3, 2, 272, 144),
    "qwen3": (128, 8, 2048, 768),
    "qwen3-part": (16, 8, 2048, 768),
    "mixtral": (8, 2, 1024, 3584),
}
CASES = [
    ("ragged", 1, HALF),
    ("ragged", 5, torch.float32),
    ("ragged", 30, HALF),
    ("even", 130, HALF),
]
if DEVICE.type == "cuda":  # the interpreter is too slow for more
    CASES += product(("qwen3", "mixtral"), (1, 2, 70, 150, 300, 700, 5000), [HALF])
    CASES += [("ragged", 1, torch.float32), ("ragged", 300, torch.float32)]


def scene(shape, tokens, dtype, renormalized=True):
    """The rows' mean square is 1, so that the norm rounds nothing that the router sees."""
    experts, active, width, inner = SHAPES[shape]

    def weight(*size):
        return (torch.randn(size, device=DEVICE) * size[-1] ** -0.5).to(dtype)

    weights = (
        weight(experts, width),
        weight(experts * 2 * inner, width),
        weight(experts * width, inner),
    )
    norm = Norm(2 ** randn(width).round().clamp(-1, 1).to(dtype), None, 0.0)
    return (
        randn(tokens, width).sign().to(dtype),
        norm,
        ExpertWeights(
            Router(weights[0], experts, active, renormalized), *weights[1:], range(experts)
        ),
    )


FORMATS = {  # the encoding, group and scales' type, and the options of `packed.empty`
    "int4": (Encoding.INT4, 128, torch.float16, {}),
    "int4-zeros": (Encoding.INT4, 32, torch.bfloat16, {"zeros": True}),
    "int4-act-order": (Encoding.INT4, 64, torch.float16, {"zeros": True, "order": True}),
    "int8": (Encoding.INT8, 1 << 14, torch.float32, {}),
    "int8-zeros": (Encoding.INT8, 32, torch.float16, {"zeros": True}),
    "mxfp4": (Encoding.E2M1, 32, torch.uint8, {}),
    "nvfp4": (Encoding.E2M1, 16, FP8, {"row_scales": True}),
    "fp8-weights": (Encoding.E4M3, 128, torch.float32, {}),
    "fp8-blocks": (Encoding.E4M3, 128, torch.float32, {"fp8_inputs": True}),
}
QUANTIZED_CASES = [("blocks", 1), ("blocks", 5)]
if DEVICE.type == "cuda":
    QUANTIZED_CASES += [("blocks", 300), *(("qwen3-part", tokens) for tokens in (1, 8, 32, 80))]


def random_stack(format, experts, rows, inputs):
    """Random codes of some experts, and the float64 weights that the format's definition gives."""
    (encoding, group, scale_dtype, options), rows = FORMATS[format], experts * rows
    stack = packed.empty(rows, inputs, encoding, group, scale_dtype, DEVICE, **options)
    group_of, given = torch.arange(inputs, device=DEVICE) // group, {}

    def random_codes(*shape):
        return torch.randint(1 << encoding.bits, shape, device=DEVICE, dtype=torch.uint8)

    codes = random_codes(rows, inputs)
    if encoding is Encoding.E4M3:
        codes[codes & 127 == 127] = 0  # not NaN
        values = codes.view(FP8).double()
    elif encoding is Encoding.E2M1:
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE).double()
        values = torch.cat([sizes, -sizes])[codes.int()]
    elif options.get("zeros"):
        given["zeros"] = random_codes(*stack.scales.shape)
        values = codes.double() - given["zeros"][:, group_of]
    else:
        values = codes.double() - 2 ** (encoding.bits - 1)
    scales = 0.5 + torch.rand(stack.scales.shape, device=DEVICE)
    size = inputs**-0.5 / float(values.std())
    if options.get("row_scales"):
        given["row_scales"] = size * (0.5 + torch.rand(rows, device=DEVICE))
        values *= given["row_scales"][:, None]
    else:
        scales *= size
    if scale_dtype == torch.uint8:
        exponents = scales.log2().round()
        scales, values = (exponents + 127).byte(), values * (2**exponents)[:, group_of]
    else:
        scales = scales.to(scale_dtype)
        values *= scales.double()[:, group_of]
    packed.pack(replace(stack, order=None), codes, scales, **given)
    if options.get("order"):  # each expert has its own
        stack = replace(stack, order=torch.rand(experts, inputs, device=DEVICE).argsort().int())
        for own, order in zip(values.chunk(experts), stack.order, strict=True):
            own[:, order] = own.clone()
    return stack, values


def quantized_scene(format, shape, tokens, dtype=HALF):
    """As `scene`, and then the mixture's dequantized twin."""
    (hidden, norm, moe), (experts, _, width, inner) = scene(shape, tokens, dtype), SHAPES[shape]
    if format == "fp8-channels":
        stacks = [fp8.quantize(stack) for stack in (moe.up, moe.down)]
        pairs = [(one, one.values.double() * one.scales[:, None]) for one in stacks]
    else:
        pairs = [
            random_stack(format, experts, *size) for size in ((2 * inner, width), (width, inner))
        ]
    mixtures = (replace(moe, up=up, down=down) for up, down in zip(*pairs, strict=True))
    return hidden, norm, *mixtures


def expected_of(hidden, norm, moe, rounded=lambda x: x):
    """In float64, with every expert on every token. Also, which tokens are clear of a tie."""
    x = hidden.double() * norm.weight
    shares = (x @ moe.router.weight.double().T).softmax(1)
    last, following = shares.topk(moe.router.active + 1).values[:, -2:].T
    shares *= shares >= last[:, None]
    shares /= shares.sum(1, keepdim=True) if moe.router.renormalized else 1
    total = torch.zeros_like(x)
    stacks = moe.up.chunk(moe.router.experts), moe.down.chunk(moe.router.experts)
    for share, gate_up, down in zip(shares.T, *stacks, strict=True):
        gate, up = (rounded(x) @ gate_up.double().T).chunk(2, 1)
        total += share[:, None] * rounded(F.silu(gate) * up) @ down.double().T
    return total, last > 1.0001 * following


@pytest.mark.parametrize(("shape", "tokens", "dtype"), CASES)
def test_a_mixture_matches_float64(shape, tokens, dtype):
    add = tokens not in (5, 70)
    hidden, norm, moe = scene(shape, tokens, dtype, renormalized=add)
    expected, clear = expected_of(hidden, norm, moe)
    assert clear.float().mean() > 0.95
    for kernels in triton_kernels(), TorchKernels():
        kernels.fused_moe(got := hidden.clone(), norm, moe, ints([tokens]), add)
        assert_near(got[clear], (expected + hidden * add)[clear], dtype)


@pytest.mark.parametrize(("shape", "tokens"), QUANTIZED_CASES)
@pytest.mark.parametrize("format", FORMATS)
def test_packed_experts_match_float64(format, shape, tokens):
    hidden, norm, moe, twin = quantized_scene(format, shape, tokens)
    expected, clear = expected_of(hidden, norm, twin)
    hopper = format != "fp8-blocks"  # Other cards do not round its inputs.
    for kernels in triton_kernels(hopper=hopper), TorchKernels():
        kernels.fused_moe(got := hidden.clone(), norm, moe, ints([tokens]), False)
        assert_near(got[clear], expected[clear], HALF)


def rounded_by_block(x):
    return torch.cat([rounded_along(block, 1) for block in x.split(128, 1)], 1)


ROUNDINGS = {"fp8-blocks": rounded_by_block, "fp8-channels": lambda x: rounded_along(x, 1)}


def rounding_kernels(format):
    if not (kernels := triton_kernels()).gpu.hardware.hopper and format == "fp8-blocks":
        pytest.skip("this card does not round the inputs of block FP8")
    return kernels


@pytest.mark.parametrize("load", [4, 16, 32, 256] if DEVICE.type == "cuda" else [4, 256])
@pytest.mark.parametrize("format", ROUNDINGS)
def test_a_grouped_matmul_in_fp8_matches_float64_on_the_same_rounded_inputs(format, load):
    gpu, (_, _, moe, twin) = rounding_kernels(format).gpu, quantized_scene(format, "blocks", 1)
    rows, _, tile = experts.choose_tiles(gpu, moe, load, 2)
    pairs = torch.cat([torch.randperm(2 * rows - 3), torch.full((3,), -1)]).view(2, rows)
    tiles = floats.Tiles(ints([2]), ints([2, 1] + [0] * 6), ints(pairs.repeat(4, 1)))
    x = randn(2 * rows - 3, moe.inner_size) * 2 ** randn(2 * rows - 3, 1)
    got = randn(len(x), moe.router.weight.shape[1])
    if format == "fp8-blocks":
        experts.packed.grouped_matmul(gpu, x, moe.down, got, None, tiles, tile, gated=False)
    else:
        floats.grouped_matmul(gpu, quantize(gpu, x, None), moe.down, got, tiles, tile, gated=False)
    for expert, own in zip((2, 1), pairs, strict=True):
        own, weight = own[own >= 0], twin.down.chunk(3)[expert]
        assert_near(got[own], ROUNDINGS[format](x[own].double()) @ weight.T, torch.float16)


@pytest.mark.parametrize(("shape", "tokens"), [case for case in QUANTIZED_CASES if case[1] > 1])
@pytest.mark.parametrize("format", ROUNDINGS)
def test_experts_in_fp8_round_the_inputs_of_both_matmuls(format, shape, tokens):
    """The first matmul's least error can round one of the second's inputs the other way.

    That moves a token by up to a few percent, so only the median token can be held closely.
    """
    hidden, norm, moe, twin = quantized_scene(format, shape, tokens, torch.float32)
    expected, clear = expected_of(hidden, norm, twin, ROUNDINGS[format])
    rounding_kernels(format).fused_moe(got := hidden.clone(), norm, moe, ints([tokens]), False)
    errors = ((got - expected).norm(dim=1) / expected.norm(dim=1))[clear]
    print(f"median error {errors.median():.4f}, largest {errors.max():.4f}")
    assert errors.median() < 0.01  # Without the rounding, it is 0.02.
    assert errors.max() < 0.08


@pytest.mark.parametrize("shape", [shape for shape, tokens in QUANTIZED_CASES if tokens == 1])
def test_one_token_is_not_rounded_for_experts_in_fp8(shape):
    hidden, norm, moe, twin = quantized_scene("fp8-channels", shape, 1)
    triton_kernels().fused_moe(got := hidden.clone(), norm, moe, ints([1]), True)
    assert_near(got, expected_of(hidden, norm, twin)[0] + hidden, HALF)


@pytest.mark.parametrize("tokens", [1, 5])
def test_experts_can_read_their_input_without_a_norm(tokens):
    hidden, norm, moe = scene("ragged", tokens, torch.float32)
    expected, _ = expected_of(hidden, norm, moe)
    normed = hidden * norm.weight
    for kernels in triton_kernels(), TorchKernels():
        kernels.fused_moe(got := normed.clone(), None, moe, ints([tokens]), True)
        assert_near(got, expected + normed, torch.float32)


def held_by_one_rank(moe, held):
    def rows(stack):
        each = stack.shape[0] // moe.router.experts
        return stack[held.start * each : held.stop * each]

    return replace(moe, up=rows(moe.up), down=rows(moe.down), held=held)


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_ranks_that_hold_whole_experts_add_up_to_the_mixture(format, tokens):
    hidden, norm, moe = scene("ragged", tokens, HALF)
    twin = moe
    if format:
        hidden, norm, moe, twin = quantized_scene(format, "ragged", tokens)
    expected, _ = expected_of(hidden, norm, twin)
    for kernels in triton_kernels(), TorchKernels():
        total = torch.zeros_like(expected)
        for held in range(1), range(1, 2), range(2, 3), range(3, 4), range(4, 6):  # some stay idle
            share = held_by_one_rank(moe, held)
            kernels.fused_moe(got := hidden.clone(), norm, share, ints([tokens]), held.start == 0)
            total += got
        assert_near(total, expected + hidden, HALF)


def test_all_tokens_may_choose_the_same_experts():
    hidden, norm, moe = scene("ragged", 1, HALF)
    got = hidden.repeat(40, 1)
    triton_kernels().fused_moe(got, norm, moe, ints([40]), False)
    assert_near(got, expected_of(hidden, norm, moe)[0].expand(40, -1), HALF)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN
def test_nan_stays_in_its_own_token_and_padding_reaches_none():
    hidden, norm, moe = scene("ragged", 6, HALF)
    expected, _ = expected_of(hidden, norm, moe)
    hidden[[0, 4, 5], 7] = torch.nan
    for kernels, rows in product((triton_kernels(), TorchKernels()), (1, 6)):
        kernels.fused_moe(got := hidden[:rows].clone(), norm, moe, ints([4]), False)
        assert got[0].isnan().all()
        if rows > 1:
            assert_near(got[1:4], expected[1:4], HALF)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize("format", [None, "fp8-channels", "fp8-blocks", "int4", "int4-act-order"])
def test_a_graph_routes_anew_at_each_replay_and_repeats_bit_for_bit(format, tokens):
    hidden, norm, moe, *_ = (
        quantized_scene(format, "qwen3-part", tokens) if format else scene("qwen3", tokens, HALF)
    )
    kernels, count, graph = triton_kernels(), ints([tokens]), torch.cuda.CUDAGraph()

    def layers(x):
        for _ in range(4):
            kernels.fused_moe(x, norm, moe, count, True)
        return x

    layers(hidden)
    with torch.cuda.graph(graph):
        layers(hidden)
    for _ in range(20):
        given = hidden.normal_().clone()
        graph.replay()
        for _ in range(4):
            kernels.fused_moe(given, norm, moe, count, True)
            torch.cuda.synchronize()
        assert torch.equal(hidden, given)
