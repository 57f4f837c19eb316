"""Lock files: the choices for each subgraph as YAML, with a line for each nest. They hold no times, so they repeat."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import yaml

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.config.keys import parse_switch, whole_in
from ocannlc.formats.config.yaml_files import composed, line_of, refuse
from ocannlc.formats.errors import suggestion
from ocannlc.formats.file_guard import PathLike, updating
from ocannlc.formats.files import writing
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.axes import AxisName
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.results.choices import Choices, Form, KernelChoice, NestChoice

VERSION = 1
MAX_BYTES = 16 << 20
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


@dataclass
class Lock:
    subgraphs: dict[Key, Locked] = field(default_factory=dict)
    # Their keys have the budget in place of the layouts.
    budgets: dict[Key, Recomputation] = field(default_factory=dict)


def outranks(new: ChosenBy, old: Locked | Recomputation | None) -> bool:
    """A search replaces the fixed rule's choices, and timings replace a search's."""
    return old is None or get_args(ChosenBy).index(new) > get_args(ChosenBy).index(old.chosen_by)


def _names(names: tuple[str, ...]) -> str:
    return f"[{', '.join(names)}]"


def _nest_text(nest: NestChoice) -> str:
    form = nest.form
    shown = {
        "stage": nest.name,
        "across": form.across and _names(form.across),
        "vectors": nest.vectors,
        "down": form.down and _names(form.down),
        "rows": (form.down or nest.rows > 1) and nest.rows,
        "outer": not nest.rows_outside and "columns",
        "unroll": nest.unroll > 1 and nest.unroll,
        "rolled": nest.rolled and "true",
        "prefetch": nest.prefetch and "true",
        "panels": form.panels,
        "copied": form.copied and "true",
        "row_panels": form.row_panels,
    }
    if blocking := nest.blocking:
        shown |= {
            "threads": f"[{blocking.down}, {blocking.across}]",
            "width": blocking.width > 1 and blocking.width,
            "depth": blocking.depth,
            "buffers": blocking.buffers > 1 and blocking.buffers,
            "instruction": blocking.instruction,
            "swizzled": blocking.swizzled and "true",
        }
    return f"{{{', '.join(f'{key}: {value}' for key, value in shown.items() if value)}}}"


def _key_lines(key: Key, second: str) -> Iterator[str]:
    yield from (f'- content: "{key.content}"', f'  {second}: "{key.layouts}"')
    yield from (f'  target: "{key.target}"', f'  numerics: "{key.numerics}"')


def _lines(lock: Lock) -> Iterator[str]:
    yield from ("# Schedules for `ocannlc schedule --lock`.", f"version: {VERSION}", "subgraphs:")
    for key, locked in lock.subgraphs.items():
        yield from ("", *_key_lines(key, "layouts"), f"  chosen_by: {locked.chosen_by}")
        yield from (f"  stages: {_names(locked.choices.stages)}", f"  inlined: {_names(locked.choices.inlined)}")
        yield "  kernels:"
        for kernel in locked.choices.kernels:
            yield from (f"  - task: {{{', '.join(f'i{axis}: {size}' for axis, size in kernel.grid)}}}", "    nests:")
            yield from (f"    - {_nest_text(nest)}" for nest in kernel.nests)
    yield from ("", "budgets:") if lock.budgets else ()
    for key, again in lock.budgets.items():
        yield from ("", *_key_lines(key, "budget"), f"  chosen_by: {again.chosen_by}")
        yield from (f"  recomputed: {again.stages}", f"  thrifty: {str(again.memory_first).lower()}")


# Reading. A parser takes a node of YAML, and gives its value or refuses it by its line.
_Parser = Callable[[yaml.Node], Any]


def _scalar(parse: Callable[[str], object]) -> _Parser:
    def parser(node: yaml.Node) -> object:
        if not isinstance(node, yaml.ScalarNode):
            refuse(node, "expected one value")
        try:
            return parse(node.value.strip())
        except ValueError as expected:
            refuse(node, f"expected {expected}, and found {node.value!r:.60}")

    return parser


def _matching(pattern: str, what: str, kind: type[str] = str) -> _Parser:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(what)
        return kind(text)

    return _scalar(parse)


def _items(node: yaml.Node) -> list[yaml.Node]:
    if not isinstance(node, yaml.SequenceNode) and node.value != "":
        refuse(node, "expected a list")
    return list(node.value)


def _list_of(parser: _Parser) -> _Parser:
    return lambda node: tuple(map(parser, _items(node)))


def _fields(node: yaml.Node, parsers: Mapping[str, _Parser], optional: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(node, yaml.MappingNode):
        refuse(node, "expected `key: value`")
    found = {}
    for key, value in node.value:
        if (name := _scalar(str)(key)) not in parsers:
            refuse(key, f"unknown key {name!r}{suggestion(name, parsers)}")
        if name in found:
            refuse(key, f"{name} is given twice")
        found[name] = parsers[name](value)
    if missing := [name for name in parsers if name not in found and name not in optional]:
        refuse(node, f"{missing[0]} is missing")
    return found


_WHOLE, _SWITCH = _scalar(whole_in(0, 10**15)), _scalar(parse_switch)
_STAGE = _matching(r"\w+(\.pack|\.rows)?", "the name of a stage", Ref)
_AXES = _list_of(_matching(r"[ik]\d\d?", "an axis, such as i0", AxisName))
_OUTER, _INSTRUCTION = _matching("rows|columns", "rows or columns"), _matching(r"[\w.]+", "an instruction")
_KEY_PART = _matching(r"[\w ,.=+-]*", "a key as ocannlc wrote it")
_CHOSEN_BY = _matching("|".join(get_args(ChosenBy)), "rule, model or measure")

_TASK = {f"i{axis}": _WHOLE for axis in range(100)}
_FORM = {"across": _AXES, "down": _AXES, "panels": _WHOLE, "copied": _SWITCH, "row_panels": _WHOLE}
_TILING = {"rows": _WHOLE, "vectors": _WHOLE, "unroll": _WHOLE, "rolled": _SWITCH, "prefetch": _SWITCH}
_BLOCKING = {"width": _WHOLE, "depth": _WHOLE, "buffers": _WHOLE, "instruction": _INSTRUCTION, "swizzled": _SWITCH}
_NEST = _FORM | _TILING | _BLOCKING | {"outer": _OUTER, "threads": _list_of(_WHOLE)}


def _nest(node: yaml.Node) -> NestChoice:
    found = _fields(node, _NEST | {"stage": _STAGE}, optional=_NEST)
    form, tiling, staging = ({key: found[key] for key in part if key in found} for part in (_FORM, _TILING, _BLOCKING))
    blocking = None
    if "threads" in found or staging:
        if len(threads := found.get("threads", ())) != 2:
            refuse(node, "a GPU's nest needs threads down and across, such as [8, 32]")
        blocking = Blocking(down=threads[0], across=threads[1], **staging)
    rows_outside = found.get("outer", "rows") == "rows"
    return NestChoice(found["stage"], Form(**form), rows_outside=rows_outside, blocking=blocking, **tiling)


def _kernel(node: yaml.Node) -> KernelChoice:
    found = _fields(node, {"task": lambda sizes: _fields(sizes, _TASK, optional=_TASK), "nests": _list_of(_nest)})
    if not found["nests"]:
        refuse(node, "a kernel has at least one nest")
    return KernelChoice(tuple((int(axis[1:]), size) for axis, size in found["task"].items()), found["nests"])


def _entries(node: yaml.Node, second: str, parsers: Mapping[str, _Parser]) -> Iterator[tuple[Key, Any, int]]:
    """The key, the fields and the line of each entry of a list."""
    parts, lines = ("content", second, "target", "numerics"), dict[Key, int]()
    for item in _items(node):
        found = _fields(item, {**dict.fromkeys(parts, _KEY_PART), "chosen_by": _CHOSEN_BY, **parsers})
        if (key := Key(*(found[part] for part in parts))) in lines:
            refuse(item, f"this entry has the same key as the one on line {lines[key]}")
        lines[key] = line_of(item)
        yield key, found, lines[key]


def _subgraphs(node: yaml.Node) -> dict[Key, Locked]:
    parsers = {"stages": _list_of(_STAGE), "inlined": _list_of(_STAGE), "kernels": _list_of(_kernel)}
    return {
        key: Locked(Choices(found["stages"], found["inlined"], found["kernels"]), found["chosen_by"], line)
        for key, found, line in _entries(node, "layouts", parsers)
    }


def _budgets(node: yaml.Node) -> dict[Key, Recomputation]:
    return {
        key: Recomputation(found["recomputed"], found["thrifty"], found["chosen_by"], line)
        for key, found, line in _entries(node, "budget", {"recomputed": _WHOLE, "thrifty": _SWITCH})
    }


def _lock(root: yaml.Node) -> Lock:
    # First, because another version may have other keys.
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        if key.value == "version" and (version := _WHOLE(value)) != VERSION:
            refuse(value, f"this ocannlc reads lock files of version {VERSION}, not {version}; upgrade ocannlc")
    found = _fields(root, {"version": _WHOLE, "subgraphs": _subgraphs, "budgets": _budgets}, optional=["budgets"])
    return Lock(found["subgraphs"], found.get("budgets", {}))


@contextmanager
def _turn_in(folder: str) -> Iterator[None]:
    """Builds take turns, where the system can lock a folder."""
    with ExitStack() as held:
        with suppress(ImportError, OSError):
            import fcntl

            held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def read_lock(path: PathLike) -> Lock:
    """A file that is absent or empty locks nothing."""
    with updating():
        root = composed(path, MAX_BYTES, takes_aliases=False) if os.path.lexists(path) else None
    return Lock() if root is None else _lock(root)


def update_lock(path: PathLike, change: Callable[[Lock], Lock]) -> None:
    """It is read afresh, so that what other builds have added meanwhile stays. With nothing new it is not written."""
    with _turn_in(os.path.dirname(os.path.realpath(path))):
        if (new := change(old := read_lock(path))) != old:
            with writing(path) as file:
                file.write("".join(f"{line}\n" for line in _lines(new)).encode())
