"""A timeline in the Trace Event format, which Perfetto opens."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


class Trace:
    """Times are those of `time.perf_counter`. Spans lie on one track, so they must nest."""

    def __init__(self) -> None:
        self._origin = time.perf_counter()
        self._events: list[dict[str, Any]] = []

    def add(self, category: str, name: str, start: float, end: float, details: Mapping[str, object]) -> None:
        # Whole nanoseconds, as Perfetto keeps them, so that rounding cannot make neighbours overlap.
        first, last = (round((moment - self._origin) * 1e9) for moment in (start, end))
        event = {"ph": "X", "cat": category, "name": name, "ts": first / 1e3, "dur": (last - first) / 1e3}
        self._events.append(event | {"pid": 1, "tid": 1, "args": dict(details)})

    @contextmanager
    def span(self, category: str, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(category, name, start, time.perf_counter(), {})

    def seconds(self, category: str) -> float:
        return float(sum(event["dur"] for event in self._events if event["cat"] == category) / 1e6)

    def to_json(self, process: str) -> str:
        titles = {"process_name": process, "thread_name": "caller"}
        names = [{"ph": "M", "name": key, "pid": 1, "tid": 1, "args": {"name": name}} for key, name in titles.items()]
        events = sorted(self._events, key=lambda event: (event["ts"], -event["dur"]))
        return json.dumps({"traceEvents": names + events, "displayTimeUnit": "ns"}) + "\n"
