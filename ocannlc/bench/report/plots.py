"""Plots as inline SVG. The style sheet gives them their colours."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from ocannlc.bench.report.markup import Content, tag

Point = tuple[float, float]

_WIDTH, _HEIGHT = 540, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 522, 12, 254
_MOST_TICKS = 6
# Beyond it, the width of a scale would overflow.
LARGEST = 1e300


@dataclass(frozen=True)
class Scale:
    title: str
    low: float
    high: float
    ticks: Sequence[float]
    is_log: bool = False

    @staticmethod
    def linear(title: str, low: float, high: float, *, counts: bool = False) -> "Scale":
        """It ends on round numbers, unless it counts."""
        if high - low <= max(1e-4 * abs(high), 1 / LARGEST):
            low, high = (low - (room := 1 if counts else max(abs(high) / 10, 1e-9)), high + room)
        rough = max((high - low) / _MOST_TICKS, counts)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        ticks = [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
        if counts:
            return Scale(title, low, high, [tick for tick in ticks if low <= tick <= high])
        return Scale(title, ticks[0], ticks[-1], ticks)

    @staticmethod
    def log(title: str, low: float, high: float) -> "Scale":
        """It takes in two powers of ten at least, so that there are ticks to read it by."""
        low = max(low / 1.3, 1 / LARGEST)
        high = max(high * 1.3, 10.0 ** (math.ceil(math.log10(low)) + 1))
        first, last = math.ceil(math.log10(low)), math.floor(math.log10(high))
        ticks = [10.0**power for power in range(first, last + 1, max(math.ceil((last - first) / _MOST_TICKS), 1))]
        return Scale(title, low, high, ticks, is_log=True)

    def share(self, value: float) -> float:
        places = (self.low, min(max(value, self.low), self.high), self.high)
        low, at, high = map(math.log, places) if self.is_log else places
        return (at - low) / (high - low)


def _tick_text(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.6g}"


class Plot:
    """`description` is what a screen reader says in its place."""

    def __init__(self, x: Scale, y: Scale, description: str) -> None:
        self.x, self.y = x, y
        self.svg = tag("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=description)
        for tick in x.ticks:
            at, _ = self._place((tick, y.low))
            self.svg.append(tag("line", x1=at, x2=at, y1=_TOP, y2=_BOTTOM, class_="grid"))
            self.svg.append(tag("text", _tick_text(tick), x=at, y=_BOTTOM + 17, text_anchor="middle"))
        for tick in y.ticks:
            _, at = self._place((x.low, tick))
            self.svg.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=at, y2=at, class_="grid"))
            self.svg.append(tag("text", _tick_text(tick), x=_LEFT - 7, y=at + 4, text_anchor="end"))
        upright = f"translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
        self.svg.append(tag("text", x.title, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 6, text_anchor="middle"))
        self.svg.append(tag("text", y.title, transform=upright, text_anchor="middle"))

    def _place(self, point: Point) -> Point:
        return _LEFT + self.x.share(point[0]) * (_RIGHT - _LEFT), _BOTTOM - self.y.share(point[1]) * (_BOTTOM - _TOP)

    def _points(self, points: Iterable[Point]) -> str:
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in map(self._place, points))

    def line(self, points: Iterable[Point], style: str, tip: str) -> None:
        self.svg.append(tag("polyline", tag("title", tip), points=self._points(points), class_=f"line {style}"))

    def band(self, lows: Sequence[Point], highs: Sequence[Point], style: str) -> None:
        self.svg.append(tag("polygon", points=self._points([*lows, *reversed(highs)]), class_=f"band {style}"))

    def dot(self, point: Point, radius: float, style: str, tip: str) -> None:
        x, y = self._place(point)
        self.svg.append(tag("circle", tag("title", tip), cx=x, cy=y, r=radius, class_=f"dot {style}"))

    def figure(self, title: str, *caption: Content) -> Element:
        return tag("figure", tag("figcaption", tag("strong", title), " ", *caption), self.svg)


def legend(entries: Iterable[tuple[str, str]]) -> Element:
    """Each entry is a line's style and its name."""
    keys = tag("span", class_="legend")
    for style, name in entries:
        sample = tag("polyline", points="0,5 30,5", class_=f"line {style}")
        keys.append(tag("span", tag("svg", sample, viewBox="0 0 30 10", aria_hidden="true"), name))
    return keys
