"""Cases to measure, and tables of what was measured."""

import itertools
import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from warploom._text import Table, figure

# By case, then by contender. A case may be a tuple, and a missing figure None.
Results = Mapping[Any, Mapping[str, Any]]


def grid(**choices: Iterable[Any]) -> list[dict[str, Any]]:
    """Every combination, as keyword arguments. The last one varies fastest."""
    for name, values in choices.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"grid: {name} is {values!r}, but needs to be a list of values")
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def parts_of(case: Any) -> list[str]:
    return [str(part) for part in (case if isinstance(case, tuple) else [case])]


def name_of(case: Any) -> str:
    return " ".join(filter(None, parts_of(case)))


def contenders_of(results: Results) -> list[str]:
    if not (isinstance(results, Mapping) and all(isinstance(r, Mapping) for r in results.values())):
        raise TypeError("results need to be a dict by case, of dicts by contender")
    return list(dict.fromkeys(name for row in results.values() for name in row))


def number(value: Any) -> float | None:
    """None for what cannot be drawn or compared."""
    try:
        return float(value) if math.isfinite(float(value)) else None
    except (TypeError, ValueError):
        return None


def _cell(value: Any) -> str:
    return "-" if value is None else figure(value) if isinstance(value, float) else str(value)


def markdown_table(results: Results, *, title: str = "", unit: str = "") -> str:
    """A row for each case, and a column for each contender. Floats get three digits."""
    names = contenders_of(results)
    rows = [[name_of(case), *(_cell(row.get(n)) for n in names)] for case, row in results.items()]
    return Table(": ".join(filter(None, (title, unit))), ["Case", *names], rows).markdown()


def compare_runs(seconds: Results, earlier: Results) -> dict[str, dict[str, float]]:
    """The speed of `seconds` over that of `earlier`, wherever both have a time."""
    before = {name_of(case): row for case, row in earlier.items()}
    speedups: dict[str, dict[str, float]] = {}
    for case, row in seconds.items():
        for name, value in row.items():
            now, then = number(value), number(before.get(name_of(case), {}).get(name))
            if now and then:
                speedups.setdefault(name_of(case), {})[name] = then / now
    return speedups


def comparison(seconds: Results, earlier: Results, source: object) -> str:
    """As a table, with geometric means."""
    if not (speedups := compare_runs(seconds, earlier)):
        return f"No case and contender of this run is in {source}."
    means = {
        name: statistics.geometric_mean(row[name] for row in speedups.values() if name in row)
        for name in contenders_of(speedups)
    }
    return markdown_table(speedups | {"(mean)": means}, title=f"Speed over that in {source}")
