"""Scouts: forked processes that search an entry's later subgraphs, and send back how each stage's forms rank.

Ranking is most of the search, and follows from a stage and its operands' layouts alone. A scout guesses the layouts at
its start. It soon meets the true ones, since each product chooses its result's anew. The search never waits for a
scout, so only its time depends on them.
"""

import os
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate, pairwise
from multiprocessing import Pipe, get_context
from multiprocessing.connection import Connection
from signal import SIG_IGN, SIGINT, signal
from typing import Any

from ocannlc.formats.results.locks import KEY_DIGITS
from ocannlc.passes.common.forking import cores_to_fork_for
from ocannlc.passes.schedule.search.subgraphs import Subgraph

_MOST_SCOUTS = 7
# In stages without a product: what a product takes to search, and the least that is worth a fork.
_PRODUCT_WORK, _LEAST_SHARE = 8, 48
# The search itself ranks less than a scout does, since it must also find everyone's kernels.
_OWN_SHARE = 0.7
_LOWEST_PRIORITY = 19


class Reports:
    """The answers that scouts have sent. In a scout, `tell` sends one."""

    def __init__(self) -> None:
        self.inboxes: list[Connection] = []
        self.tell: Callable[[tuple[object, Any]], None] = lambda report: None
        self._received: dict[object, Any] = {}

    def answer(self, problem: object, solve: Callable[[], Any]) -> Any:
        """A scout's, if one has come."""
        for inbox in self.inboxes:
            # A scout may have ended, or been killed within a report.
            with suppress(EOFError, OSError):
                while inbox.poll():
                    self._received.update([inbox.recv()])
        if (found := self._received.pop(problem, None)) is None:
            self.tell((problem, found := solve()))
        return found


def _starts(subgraphs: Sequence[Subgraph], searched: Collection[str]) -> list[int]:
    """Where each scout starts, so that they have equal shares of the new work."""
    seen, work = set(searched), []
    for subgraph in subgraphs:
        is_new = (content := subgraph.content[:KEY_DIGITS]) not in seen
        work.append(sum(_PRODUCT_WORK if stage.dot else 1 for stage in subgraph.stages) if is_new else 0)
        seen.add(content)
    if (shares := sum(work) // _LEAST_SHARE) < 2:
        return []
    scouts = min(shares - 1, cores_to_fork_for() - 1, _MOST_SCOUTS)
    middles = [done - each / 2 for done, each in zip(accumulate(work), work, strict=True)]
    ends = (sum(work) * (_OWN_SHARE + n) / (_OWN_SHARE + scouts) for n in range(scouts))
    return sorted({max(bisect_left(middles, end), 1) for end in ends} - {len(work)})


def _scout(search: Callable[[range], object], part: range, reports: Reports, outbox: Connection) -> None:
    signal(SIGINT, SIG_IGN)
    os.nice(_LOWEST_PRIORITY)
    for inbox in reports.inboxes:
        inbox.close()
    reports.inboxes, reports.tell = [], outbox.send
    # An error may come of a wrong guess. The search meets any true one for itself.
    with suppress(Exception):
        search(part)


@contextmanager
def scouting(
    subgraphs: Sequence[Subgraph], searched: Collection[str], search: Callable[[range], object], reports: Reports
) -> Iterator[None]:
    """In the block, scouts `search` the subgraphs of some numbers. `searched` has the contents that need none."""
    with ExitStack() as ending:
        ending.callback(reports.inboxes.clear)
        for start, end in pairwise([*_starts(subgraphs, searched), len(subgraphs)]):
            inbox, outbox = Pipe(duplex=False)
            reports.inboxes.append(ending.enter_context(inbox))
            scout = get_context("fork").Process(target=_scout, args=(search, range(start, end), reports, outbox))
            # The system may have no process to spare.
            with outbox, suppress(OSError):
                scout.start()
                ending.callback(scout.join)
                ending.callback(scout.kill)
        yield
