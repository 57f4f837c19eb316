"""The page's section for training logs: a plot of each quantity, with a curve for each run."""

import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from ocannlc.bench.report.markup import Line, table, tag
from ocannlc.bench.report.plots import LARGEST, Plot, Point, Scale, legend
from ocannlc.formats.results.training_log import Curves

# Dashes tell the runs apart where colour cannot.
_STYLES = ("first", "second dashes-1", "third dashes-2", "fourth dashes-3", "fifth dashes-4")
_MOST_POINTS, _MOST_DOTS = 120, 30
_LOG_SCALE_FROM = 30


def _finite(curve: Sequence[Point]) -> list[Point]:
    return [point for point in curve if abs(point[1]) < LARGEST]


def _draw(plot: Plot, points: Sequence[Point], style: str, run: str) -> None:
    """A long curve is drawn as the means of stretches, in a band that keeps every spike."""
    stretches = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
    lows, means, highs = (
        [(stretch[:, 0].mean(), reduce(stretch[:, 1])) for stretch in stretches] for reduce in (np.min, np.mean, np.max)
    )
    if len(points) > _MOST_POINTS:
        plot.band(lows, highs, style.split()[0])
    plot.line(means, style, run)
    for step, value in points if len(points) <= _MOST_DOTS else ():
        plot.dot((step, value), 3, style.split()[0], f"{run}: {value:.4g} at step {step}")


def _plot(quantity: str, curves: Mapping[str, tuple[str, Sequence[Point]]]) -> Element:
    steps, values = zip(*(point for _, points in curves.values() for point in points), strict=True)
    is_log = 0 < _LOG_SCALE_FROM * min(values) < max(values)
    y = (Scale.log if is_log else Scale.linear)(quantity, min(values), max(values))
    ends = (f"{run} goes from {points[0][1]:.4g} to {points[-1][1]:.4g}" for run, (_, points) in curves.items())
    plot = Plot(Scale.linear("step", min(steps), max(steps), counts=True), y, f"{quantity}: {'; '.join(ends)}")
    for run, (style, points) in curves.items():
        _draw(plot, points, style, run)
    is_long = any(len(points) > _MOST_POINTS for _, points in curves.values())
    about = "Means of neighbouring steps, in a band from their least to their most." if is_long else ""
    return plot.figure(
        f"{quantity[0].upper()}{quantity[1:]}.", about, legend((style, run) for run, (style, _) in curves.items())
    )


def _line(run: str, quantity: str, curve: Sequence[Point]) -> Line:
    least = min((value for _, value in _finite(curve)), default=math.nan)
    values = {"first": curve[0][1], "least": least, "last": curve[-1][1]}
    shown = {name: "not finite" if math.isnan(value) else f"{value:.4g}" for name, value in values.items()}
    broken = [step for step, value in curve if math.isnan(value)]
    note = f"not finite at {len(broken):,} of them, first at step {broken[0]:,}" if broken else ""
    return {"run": run, "quantity": quantity, "steps": f"{curve[0][0]:,} to {curve[-1][0]:,}", **shown, "note": note}


def training_section(runs: Mapping[str, Curves]) -> Element:
    plots, named = tag("div", class_="plots"), list(runs.items())
    for start in range(0, len(named), len(_STYLES)):
        by_quantity: dict[str, dict[str, tuple[str, Sequence[Point]]]] = {}
        for style, (run, curves) in zip(_STYLES, named[start:], strict=False):
            for quantity, curve in curves.items():
                if points := _finite(curve):
                    by_quantity.setdefault(quantity, {})[run] = style, points
        plots.extend([_plot(*item) for item in by_quantity.items()])
    lines = [_line(run, *item) for run, curves in named for item in curves.items()]
    return tag("section", tag("h2", "Training"), plots, table("Each run's curves", "<<>>>><", lines))
