"""Gives Triton's interpreter two things that the FP8 kernels have from the GPU.

Its own FP8 neither rounds to even nor saturates, and it cannot add through a tensor descriptor.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_TYPES = {tl.float8e4nv: torch.float8_e4m3fn, tl.float16: torch.float16, tl.float32: torch.float32}
_convert_float = interpreter._convert_float


def _convert(data, source, target, rounding):
    if tl.float8e4nv not in (source, target):
        return _convert_float(data, source, target, rounding)
    raw = torch.from_numpy(np.frombuffer(data.tobytes(), np.uint8).copy())
    result = raw.view(_TYPES[source]).float().clamp(-448, 448).to(_TYPES[target])
    bits = result.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}")
    return bits.reshape(data.shape)


def _add(builder, kind, descriptor, value, offsets):
    assert kind == interpreter._ir.DESCRIPTOR_REDUCE_KIND.ADD
    pointers, mask = descriptor.materialize_pointers(offsets)
    old = interpreter._interpreter.load(pointers.data, mask.data, value.data, value.data.dtype)
    interpreter._interpreter.store(pointers.data, old + value.data, mask.data)


def complete():
    interpreter._convert_float = _convert
    interpreter.InterpreterBuilder.create_descriptor_reduce = _add
