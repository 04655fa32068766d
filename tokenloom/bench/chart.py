"""Plots the results of `tokenloom bench`."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

_PANELS = {
    "output tokens a second": ["out_tok_s"],
    "first token, ms": ["ttft_p50_ms", "ttft_p99_ms"],
    "gap between chunks, ms": ["gap_p50_ms", "gap_p99_ms"],
}


def save_chart(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    """Save a bar chart with one panel for each metric that the rows contain."""
    panels = {name: keys for name, keys in _PANELS.items() if any(row.get(keys[0]) for row in rows)}
    figure = Figure((4.5 * len(panels), 1.6 + 0.45 * len(rows)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (name, keys) in zip(all_axes, panels.items(), strict=True):
        height = 0.8 / len(keys)
        for index, key in enumerate(keys):
            positions = np.arange(len(rows)) + (index - (len(keys) - 1) / 2) * height
            values = [row.get(key) or np.nan for row in rows]
            axes.bar_label(
                axes.barh(positions, values, height, label=key.split("_")[1]), fmt="%g", padding=2
            )
        axes.set_xlabel(name)
        axes.margins(x=0.2)
        if len(keys) > 1:
            axes.legend()
    all_axes[0].set_yticks(range(len(rows)), [_label(row) for row in rows])
    all_axes[0].invert_yaxis()
    figure.savefig(path)


def _label(row: dict[str, Any]) -> str:
    if "load" in row:
        return f"{row['load']}, {row['clients']} at once"
    if "rate" in row:
        return f"{row['rate']:g} arrivals a second"
    return f"{row['clients']} at once" if "clients" in row else str(row["workload"])
