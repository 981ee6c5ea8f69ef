"""What every chart is drawn with. The SVG stands alone, and follows a dark theme."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

from warploom._text import escaped

# Each stays apart from its neighbours for the colour-blind, on white and on black.
COLOURS = ("#2f6fed", "#f0a030", "#9aa5b1", "#1fa187", "#d1495b", "#8e6ad8", "#56b4e9", "#8c6d46")
LETTER_WIDTH = 6.8  # An estimate, since the reader's machine picks the font.

_STYLE = """
.chart{font:12px system-ui,-apple-system,"Segoe UI",Helvetica,Arial,sans-serif}
.chart text{fill:#1f2328}.chart .faint{fill:#59636e}.chart .small{font-size:10px}
.chart .title{font-size:15px;font-weight:600}.chart .strong{font-weight:600}
.chart .paper{fill:#fff}
.chart .grid{stroke:#e6e9ec}.chart .axis{stroke:#8c959f;fill:none}
@media(prefers-color-scheme:dark){.chart text{fill:#e6edf3}.chart .faint{fill:#9198a1}
.chart .paper{fill:#0d1117}.chart .grid{stroke:#262c36}.chart .axis{stroke:#656c76}}
"""


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


@dataclasses.dataclass(frozen=True)
class Axis:
    """Maps values from `ticks[0]` to `ticks[-1]` onto pixels from `start` to `end`."""

    ticks: Sequence[float]
    start: float
    end: float
    logarithmic: bool = False

    @staticmethod
    def linear(values: Iterable[float], start: float, end: float) -> "Axis":
        """It includes zero."""
        ordered = sorted([0.0, *values])
        low, high = ordered[0], ordered[-1]
        rough = max(high - low, 1e-300) / 5 if high > low else 1
        decade = 10.0 ** math.floor(math.log10(rough))
        step = next(n * decade for n in (1, 2, 2.5, 5, 10, 20) if n * decade >= rough)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        return Axis([n * step for n in range(first, last + 1)], start, end)

    @staticmethod
    def decades(values: Iterable[float], start: float, end: float) -> "Axis":
        powers = [math.log10(value) for value in values]
        reach = range(math.floor(min(powers)), math.floor(max(powers)) + 2)
        return Axis([10.0**power for power in reach], start, end, logarithmic=True)

    def __call__(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        if self.logarithmic:
            low, high, value = math.log(low), math.log(high), math.log(value)
        return self.start + (self.end - self.start) * (value - low) / (high - low)


class Canvas:
    def __init__(self, width: float, title: str) -> None:
        self.width, self._title = width, title
        self._elements: list[str] = []

    def add(self, tag: str, text: str = "", tip: str = "", kind: str = "", **given: Any) -> None:
        """`tip` shows under the pointer, and `kind` is a class of the style sheet."""
        given |= {"class": kind} if kind else {}
        attributes = "".join(
            f' {name.replace("_", "-")}="{f"{v:.1f}" if isinstance(v, float) else escaped(v)}"'
            for name, v in given.items()
        )
        inside = escaped(text) + (f"<title>{escaped(tip)}</title>" if tip else "")
        self._elements.append(f"<{tag}{attributes}>{inside}</{tag}>")

    def text(self, x: float, y: float, text: str, kind: str = "", anchor: str = "start") -> None:
        self.add("text", text, kind=kind, x=x, y=y, text_anchor=anchor)

    def line(self, points: Iterable[tuple[float, float]], **given: Any) -> None:
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        self.add("polyline", points=path, **{"fill": "none"} | given)

    def rules(self, y: Axis, labels: Iterable[str], left: float, right: float) -> None:
        """A level line at each tick, with its label on the left."""
        for tick, label in zip(y.ticks, labels, strict=True):
            self.line([(left, y(tick)), (right, y(tick))], kind="grid" if tick else "axis")
            self.text(left - 7, y(tick) + 4, label, "faint", "end")

    def legend(self, names: Iterable[str], left: float, y: float) -> float:
        """Wraps where it must, and returns the baseline of its last line."""
        x = left
        for index, name in enumerate(names):
            width = 38 + LETTER_WIDTH * len(name)
            if x > left and x + width > self.width:
                x, y = left, y + 18
            self.add("rect", x=x, y=y - 10, width=11, height=11, rx=2, fill=colour(index))
            self.text(x + 16, y, name)
            x += width
        return y

    def finish(self, height: float) -> str:
        width, height = math.ceil(self.width), math.ceil(height)
        opening = (
            f'<svg xmlns="http://www.w3.org/2000/svg" class="chart" role="img" width="{width}" '
            f'height="{height}" viewBox="0 0 {width} {height}" aria-label="{escaped(self._title)}">'
        )
        paper = f'<rect class="paper" width="{width}" height="{height}" rx="6"/>'
        return "\n".join([opening, f"<style>{_STYLE}</style>", paper, *self._elements, "</svg>\n"])
