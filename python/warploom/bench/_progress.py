"""A progress bar, on standard error and only if that is a terminal."""

import datetime
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from warploom._text import printable

Item = TypeVar("Item")
_CELLS = 24


def _is_shown() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _draw(text: str) -> None:
    """The cursor goes back to the line's start, so what is printed next replaces the bar."""
    if _is_shown():
        width = _columns() - 1
        print(f"\r\x1b[K{text[:width]}\r", end="", file=sys.stderr, flush=True)


def _columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except (OSError, ValueError):
        return 80


def erase() -> None:
    _draw("")


def progress(items: Iterable[Item], *, label: str = "") -> Iterator[Item]:
    """Yields `items`, and shows how many are done and how long the rest should take."""
    items, start = list(items), time.perf_counter()
    try:
        for done, item in enumerate(items):
            bar = ("#" * (_CELLS * done // len(items))).ljust(_CELLS, ".")
            left = (time.perf_counter() - start) * (len(items) - done) / max(done, 1)
            estimate = f", {datetime.timedelta(seconds=round(left))} left" if done else ""
            _draw(f"[{bar}] {done}/{len(items)}{estimate} {printable(label)}")
            yield item
    finally:
        erase()
