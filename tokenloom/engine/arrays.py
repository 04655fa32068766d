"""Reads what a caller gave as an array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_array(value: Any) -> NDArray[Any]:
    """From numpy, torch or nested lists. Anything else comes back with no axes and no numbers."""
    try:
        if hasattr(value, "detach"):  # torch, whose bfloat16 numpy lacks
            value = (value.float() if value.is_floating_point() else value).detach().cpu()
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # ragged, or of tensors that numpy cannot read
        return np.array(None)
