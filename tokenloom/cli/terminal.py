"""What the commands print."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {9, 10}, "\ufffd") | {13: ""}


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def phase(name: str) -> Iterator[None]:
    note(f"{name} ...")
    started = time.monotonic()
    yield
    note(f"  done in {time.monotonic() - started:.1f} s")


def show(text: str) -> None:
    """A model's output, which must not be able to send a terminal commands."""
    print(text.translate(_CONTROLS) if sys.stdout.isatty() else text, end="", flush=True)
