"""Lock files: the choices for each subgraph as YAML, with a line for each nest. They hold no times, so they repeat."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import yaml

from ocannlc.formats.config.keys import parse_switch, whole_in
from ocannlc.formats.config.yaml_files import composed, line_of, refuse
from ocannlc.formats.errors import suggestion
from ocannlc.formats.file_guard import PathLike, updating
from ocannlc.formats.files import writing
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.ir.indexing.axes import AxisName
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.results.choices import Choices, Form, KernelChoice, NestChoice
from ocannlc.formats.results.locks import Algorithm, ChosenBy, Key, Lock, Locked, Recomputation

VERSION = 1
MAX_BYTES = 16 << 20
_HEADING = "# Schedules for `ocannlc schedule --lock`."


def _flow(value: object) -> str:
    """The value as YAML on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple):
        return "[" + ", ".join(map(_flow, value)) + "]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _beyond_defaults(record: Any, names: Collection[str]) -> dict[str, object]:
    defaults = {each.name: each.default for each in fields(record)}
    return {name: getattr(record, name) for name in names if getattr(record, name) != defaults[name]}


def _nest_text(nest: NestChoice) -> str:
    shown = {"stage": nest.name, **_beyond_defaults(nest.form, ["across"]), "vectors": nest.vectors}
    shown |= _beyond_defaults(nest.form, ["down"]) | _beyond_defaults(nest, ["rows"])
    shown |= {} if nest.rows_outside else {"outer": "columns"}
    # These add only the keys that are not there yet.
    shown |= _beyond_defaults(nest, _TILING) | _beyond_defaults(nest.form, _FORM)
    if blocking := nest.blocking:
        shown |= {"threads": (blocking.down, blocking.across)} | _beyond_defaults(blocking, _BLOCKING)
    return _flow(shown)


def _entry_start(key: Key, second: str, chosen_by: ChosenBy) -> str:
    quoted = {"content": key.content, second: key.layouts, "target": key.target, "numerics": key.numerics}
    return "\n- " + "".join(f'{name}: "{text}"\n  ' for name, text in quoted.items()) + f"chosen_by: {chosen_by}"


def _lines(lock: Lock) -> Iterator[str]:
    yield f"version: {VERSION}\nsubgraphs:"
    for key, locked in lock.subgraphs.items():
        yield _entry_start(key, "layouts", locked.chosen_by)
        yield f"  stages: {_flow(locked.choices.stages)}\n  inlined: {_flow(locked.choices.inlined)}\n  kernels:"
        for kernel in locked.choices.kernels:
            yield f"  - task: {_flow({f'i{axis}': size for axis, size in kernel.grid})}\n    nests:"
            yield from (f"    - {_nest_text(nest)}" for nest in kernel.nests)
    if lock.budgets:
        yield "\nbudgets:"
    for key, again in lock.budgets.items():
        yield _entry_start(key, "budget", again.chosen_by)
        yield f"  recomputed: {again.stages}\n  thrifty: {_flow(again.memory_first)}"
    if lock.algorithms:
        yield "\nalgorithms:"
    for key, algorithm in lock.algorithms.items():
        yield _entry_start(key, "among", algorithm.chosen_by)
        yield f"  stage: {algorithm.stage}\n  use: {algorithm.name}"


def _with_comments(new: list[str], old: list[str]) -> Iterator[str]:
    """The new lines, with the old ones' comments. That of a line which has changed goes above its replacement."""
    from difflib import SequenceMatcher

    # No key or value can hold a `#`.
    uncommented = [line.partition("#")[0].rstrip() or line for line in old]
    for change, old_start, old_end, start, end in SequenceMatcher(None, uncommented, new).get_opcodes():
        if change == "equal":
            yield from old[old_start:old_end]
        else:
            yield from (line[line.index("#") :] for line in old[old_start:old_end] if "#" in line)
            yield from new[start:end]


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
_BLOCKING = {"width": _WHOLE, "depth": _WHOLE, "buffers": _WHOLE, "instruction": _INSTRUCTION}
_BLOCKING |= {"swizzled": _SWITCH, "resident": _SWITCH, "rides": _SWITCH}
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


def _entries(node: yaml.Node, second: str, parsers: Mapping[str, _Parser]) -> Iterator[tuple[Key, Any, yaml.Node]]:
    """The key, the fields and the node of each entry of a list."""
    parts, lines = ("content", second, "target", "numerics"), dict[Key, int]()
    for item in _items(node):
        found = _fields(item, {**dict.fromkeys(parts, _KEY_PART), "chosen_by": _CHOSEN_BY, **parsers})
        if (key := Key(*(found[part] for part in parts))) in lines:
            refuse(item, f"this entry has the same key as the one on line {lines[key]}")
        lines[key] = line_of(item)
        yield key, found, item


def _subgraphs(node: yaml.Node) -> dict[Key, Locked]:
    parsers = {"stages": _list_of(_STAGE), "inlined": _list_of(_STAGE), "kernels": _list_of(_kernel)}
    return {
        key: Locked(Choices(found["stages"], found["inlined"], found["kernels"]), found["chosen_by"], line_of(item))
        for key, found, item in _entries(node, "layouts", parsers)
    }


def _budgets(node: yaml.Node) -> dict[Key, Recomputation]:
    return {
        key: Recomputation(found["recomputed"], found["thrifty"], found["chosen_by"], line_of(item))
        for key, found, item in _entries(node, "budget", {"recomputed": _WHOLE, "thrifty": _SWITCH})
    }


def _algorithms(node: yaml.Node) -> dict[Key, Algorithm]:
    algorithms = {}
    for key, found, item in _entries(node, "among", {"stage": _STAGE, "use": _scalar(str)}):
        if found["use"] not in (names := key.layouts.split()):
            refuse(item, f"use is {found['use']!r:.60}, and must be one of {', '.join(names)}")
        algorithms[key] = Algorithm(found["stage"], found["use"], found["chosen_by"])
    return algorithms


def _lock(root: yaml.Node) -> Lock:
    # First, because another version may have other keys.
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        if key.value == "version" and (version := _WHOLE(value)) != VERSION:
            refuse(value, f"this ocannlc reads lock files of version {VERSION}, not {version}; upgrade ocannlc")
    optional: dict[str, _Parser] = {"budgets": _budgets, "algorithms": _algorithms}
    found = _fields(root, {"version": _WHOLE, "subgraphs": _subgraphs, **optional}, optional)
    return Lock(found["subgraphs"], found.get("budgets", {}), found.get("algorithms", {}))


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
            data = Path(path).read_bytes() if os.path.exists(path) else b""
            text = data.decode(yaml.reader.Reader(data).encoding or "utf-8").lstrip("\ufeff") or _HEADING
            lines = _with_comments("\n".join(_lines(new)).splitlines(), text.splitlines())
            with writing(path) as file:
                file.write("".join(f"{line}\n" for line in lines).encode())
