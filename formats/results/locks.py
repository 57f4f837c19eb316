"""What a lock holds: the choices for each subgraph, budget and fork, by key. `lock_files` reads and writes one."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.results.choices import Choices

KEY_DIGITS = 16
ChosenBy = Literal["rule", "model", "measure"]
"""From the least to the most trusted."""


@frozen
class Key:
    """`layouts` are those of the subgraph's inputs, as earlier subgraphs have chosen them."""

    content: str
    layouts: str
    target: str
    numerics: str


@frozen
class Locked:
    choices: Choices
    chosen_by: ChosenBy
    line: int = 0


@frozen
class Recomputation:
    """For a whole entry under a memory budget: the stages that run again, and whether memory came before speed."""

    stages: int
    # `thrifty` in the file: whether the search put memory before speed.
    memory_first: bool
    chosen_by: ChosenBy
    line: int = 0


@frozen
class Algorithm:
    """How the stages at a fork are computed. The `stage` is one of them, and is only for the reader."""

    stage: Ref
    name: str
    chosen_by: ChosenBy


@dataclass
class Lock:
    subgraphs: dict[Key, Locked] = field(default_factory=dict)
    # Their keys have the budget in place of the layouts.
    budgets: dict[Key, Recomputation] = field(default_factory=dict)
    # Their keys have the names of all the algorithms there.
    algorithms: dict[Key, Algorithm] = field(default_factory=dict)


def outranks(new: ChosenBy, old: Locked | Recomputation | Algorithm | None) -> bool:
    """A search replaces the fixed rule's choices, and timings replace a search's."""
    return old is None or get_args(ChosenBy).index(new) > get_args(ChosenBy).index(old.chosen_by)
