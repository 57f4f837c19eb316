"""`@remembered`: a function whose results are kept until the compilation ends.

The search and the generator ask the same few questions again and again. Kept for longer, the answers would be a
hundred thousand objects for the cycle collector to walk, in the caller's process and again at its exit.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

from ocannlc.formats.frozen import INTERNED

Function = TypeVar("Function", bound=Callable[..., object])

_MOST_RESULTS = 1 << 14
_tables: list[Any] = []


def remembered(function: Function) -> Function:
    _tables.append(table := lru_cache(_MOST_RESULTS)(function))
    return cast(Function, table)


def forget() -> None:
    for table in _tables:
        table.cache_clear()
    INTERNED.sweep()
