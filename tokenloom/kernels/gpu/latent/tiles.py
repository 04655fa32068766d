"""Chooses the tiles of latent attention. They are sized for the widest heads that it takes."""

from tokenloom.kernels.gpu.device import Hardware
from tokenloom.kernels.gpu.tiling import AttentionTile


def absorbed(hardware: Hardware, rows: int, itemsize: int, block_size: int) -> AttentionTile:
    """Return the tile for work items of this many rows. A key takes 1,152 bytes in 16 bits."""
    if itemsize > 2:
        return AttentionTile(16, 16, 1, 8)
    # The outputs of 64 rows would overfill the registers, and a B200's tensor memory.
    # On Hopper two of these programs share a multiprocessor, so one loads while one computes.
    return AttentionTile(32 if hardware.hopper and rows > 16 else 16, min(block_size, 32), 3, 4)


def absorbed_programs(hardware: Hardware) -> int:
    """Return how many programs it takes to fill the GPU."""
    return hardware.multiprocessors * (2 if hardware.hopper else 1)


def expanded(hardware: Hardware, value_dim: int, itemsize: int) -> AttentionTile:
    """Return the tile for attention to expanded keys and values."""
    if itemsize > 2:
        return AttentionTile(16, 16, 1, 4)
    if not hardware.hopper:
        return AttentionTile(64, 32, 2, 8)
    return AttentionTile(128, 64, 3 if value_dim <= 128 else 2, 8)


def head_matmul(tokens: int, inputs: int, itemsize: int) -> tuple[int, int]:
    """Return the tokens and the outputs of a program, which holds all of their inputs at once."""
    if itemsize > 2:
        return 16, 16
    return (16, 16384 // max(inputs, 256)) if tokens <= 64 else (32, 32768 // max(inputs, 256))
