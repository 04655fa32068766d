"""What a draw gives in place of a token. The scheduler reads these too, so no torch is imported."""

FAILED_DRAW = -1  # its logits were not finite
EMPTY_DRAW = -2  # all were minus infinity
UNUSED_DRAW = -3  # it followed a draft that was wrong
