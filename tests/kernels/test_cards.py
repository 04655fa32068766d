"""The kernels, compiled for cards that the tests do not run on."""

import re
from pathlib import Path

import pytest

from tests.support.kernels.offline_compiler import CARDS, CASES, compile_for, kernels_for_card
from tokenloom.kernels import gpu

WITHOUT_TMA = 80, 86, 89, 120  # an RTX 5090 has it, but shares the kernels of the other three
TENSOR_MEMORY_COLUMNS = 512  # on a B200


def check(capability, *cases):
    variants = compile_for(capability, *cases)
    assert {variant["case"] for variant in variants} == set(cases)
    for variant in variants:
        assert variant["shared_memory"] <= CARDS[capability].shared_memory, variant
        assert variant["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, variant
        if variant["kernel"] == "_packed_vector_matmul" and variant["case"].endswith("bf16"):
            assert capability != 90 or not variant["spilled_bytes"], variant
        if variant["kernel"] in ("_grouped_matmul", "_packed_matmul"):  # See `await_dots`.
            assert not variant["registers_in_flight"], variant
        if variant["kernel"] != "prefill_attention":
            continue
        if capability not in WITHOUT_TMA:
            assert variant["tma_copies"], variant
            continue
        assert variant["async_copies"] and not variant["tma_copies"], variant
        # Float32 uses no tensor cores, and its matmuls do not fit in registers on any card.
        if variant["case"].endswith("bf16"):
            assert not variant["spilled_bytes"], variant


def test_prefill_copies_asynchronously_and_the_widest_heads_fit_in_99_kb():
    check(89, "prefill-128-bf16", "prefill-256-fp32", "decode-256-fp32")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "case"),
    [(card, case) for case in CASES for card in CARDS if card >= 89 or "fp8" not in case],
)
def test_every_kernel_compiles_and_fits_the_card(capability, case):
    check(capability, case)


@pytest.fixture(scope="module")
def launched():
    """The kernels that the cases launch, by their functions."""
    kernels = {}
    for case in CASES.values():
        case(kernels_for_card(90, lambda kernel, *_: kernels.setdefault(kernel.fn, kernel)))
    return kernels


def test_the_cases_launch_every_kernel(launched):
    paths = Path(gpu.__file__).parent.rglob("*.py")
    sources = "".join(path.read_text() for path in paths if path.name != "device.py")
    kernels = set(re.findall(r"(?:gpu\.launch|\bchain)\(\s*(?:\w+\.)?(\w+),", sources))
    assert {function.__name__ for function in launched} == kernels


def test_kernels_name_only_their_own_arguments_as_unspecialized(launched):
    """Triton ignores any other name, and would then compile a variant while serving."""
    for function, kernel in launched.items():
        options = getattr(kernel, "kwargs", None) or vars(kernel)  # the interpreter's, or the JIT's
        names = [*(options.get("do_not_specialize") or ())]
        names += options.get("do_not_specialize_on_alignment") or ()
        assert set(names) <= set(kernel.arg_names), function.__name__
