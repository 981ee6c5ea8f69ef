"""The chart of ops under the device's limits."""

import math

from warploom import _svg
from warploom._text import quantity
from warploom.profiler._findings import Findings
from warploom.profiler._observer import Sample
from warploom.profiler._page import CHART_WIDTH

_TOP, _BOTTOM, _LEFT = 30, 250, 56
_MOST_OPS = len(_svg.COLOURS)


def roofline(findings: Findings, ops: dict[str, Sample]) -> str:
    """`ops` come slowest first. Empty if none has products."""
    placed = [(name, s) for name, s in ops.items() if s.flops and s.bytes and s.seconds][:_MOST_OPS]
    limits, dtypes = findings.limits, sorted({sample.dtype for _, sample in placed})
    peaks = {dtype: limits.peaks[dtype] for dtype in dtypes if dtype in limits.peaks}
    if not peaks:
        return ""
    canvas = _svg.Canvas(CHART_WIDTH, "Roofline")
    ridges = [peak / limits.bandwidth for peak in peaks.values()]
    intensities = [min(ridges) / 3, 2 * max(ridges), *(s.flops / s.bytes for _, s in placed)]
    x = _svg.Axis.decades(intensities, _LEFT, canvas.width - 24)
    rates = [x.ticks[0] * limits.bandwidth, *(s.flops / s.seconds for _, s in placed)]
    y = _svg.Axis.decades([*rates, *peaks.values()], _BOTTOM, _TOP)

    canvas.text(_LEFT - 7, _TOP - 16, "FLOP/s", "faint", "end")
    canvas.rules(
        y,
        (quantity(tick, "").replace(".00", "").replace(".0", "") for tick in y.ticks),
        x.start,
        x.end,
    )
    for tick in x.ticks:
        canvas.line([(x(tick), _TOP), (x(tick), _BOTTOM)], kind="grid")
        canvas.text(x(tick), _BOTTOM + 17, f"{tick:g}", "faint", "middle")
    canvas.text((x.start + x.end) / 2, _BOTTOM + 36, "FLOPs a byte", "faint", "middle")

    for peak in set(peaks.values()):
        corner = x(peak / limits.bandwidth), y(peak)
        roof = [(x.start, y(x.ticks[0] * limits.bandwidth)), corner, (x.end, y(peak))]
        canvas.line(roof, kind="axis", stroke_width=2)
        names = ", ".join(dtype for dtype, rate in peaks.items() if rate == peak)
        canvas.text(corner[0] - 8, y(peak) - 2, names, "faint", "end")
    for index, (name, s) in enumerate(placed):
        canvas.add(
            "circle",
            tip=f"{name}: {quantity(s.seconds, 's')}, {quantity(s.flops / s.seconds, 'FLOP/s')}",
            cx=x(s.flops / s.bytes),
            cy=y(s.flops / s.seconds),
            r=max(13 * math.sqrt(s.seconds / placed[0][1].seconds), 3.0),
            fill=_svg.colour(index),
            fill_opacity="0.85",
        )
    return canvas.finish(canvas.legend((name for name, _ in placed), 10, _BOTTOM + 62) + 12)
