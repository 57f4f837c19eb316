"""Lock files: the choices for each subgraph as YAML, with a line for each nest. They hold no times, so they repeat."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal, NoReturn

import yaml

from ocannlc.formats.codec.records import Ref
from ocannlc.formats.config.keys import SWITCHES
from ocannlc.formats.config.yaml_files import composed
from ocannlc.formats.errors import ConfigError, suggestion
from ocannlc.formats.file_guard import PathLike, updating
from ocannlc.formats.files import writing
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.axes import AxisName
from ocannlc.formats.ir.gpu import Blocking
from ocannlc.formats.results.choices import Choices, Form, KernelChoice, NestChoice

VERSION = 1
MAX_BYTES = 16 << 20
ChosenBy = Literal["rule", "model", "measure"]

_CHOSEN_BY: dict[str, ChosenBy] = {"rule": "rule", "model": "model", "measure": "measure"}
_NEST_KEYS = ("across", "vectors", "down", "rows", "outer", "unroll", "rolled", "prefetch")
_PACKING_KEYS = ("panels", "copied", "row_panels")
_BLOCKING_KEYS = ("threads", "width", "depth", "buffers", "instruction", "swizzled")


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
    return old is None or list(_CHOSEN_BY).index(new) > list(_CHOSEN_BY).index(old.chosen_by)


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


class _Reader:
    def __init__(self, path: PathLike) -> None:
        self.path, self.visited = path, set[int]()

    def fail(self, node: yaml.Node, problem: str) -> NoReturn:
        raise ConfigError(f"{self.path}, line {node.start_mark.line + 1}: {problem}")

    def expect(self, node: yaml.Node, kind: type[yaml.Node], what: str) -> None:
        if node.tag.rpartition(":")[2] not in ("str", "map", "seq"):
            self.fail(node, "YAML tags are not allowed")
        if not isinstance(node, kind):
            self.fail(node, f"expected {what}")
        if kind is not yaml.ScalarNode and id(node) in self.visited:
            self.fail(node, "YAML aliases are not allowed")
        self.visited.add(id(node))

    def text(self, node: yaml.Node) -> str:
        self.expect(node, yaml.ScalarNode, "one value")
        return str(node.value).strip()

    def items(self, node: yaml.Node | None) -> list[yaml.Node]:
        if node is None or node.value == "":
            return []
        self.expect(node, yaml.SequenceNode, "a list")
        return list(node.value)

    def pairs(self, node: yaml.Node) -> dict[str, yaml.Node]:
        self.expect(node, yaml.MappingNode, "`key: value`")
        found: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if found.setdefault(self.text(key), value) is not value:
                self.fail(key, f"{key.value} is given twice")
        return found

    def fields(self, node: yaml.Node, needed: tuple[str, ...], optional: tuple[str, ...] = ()) -> dict[str, yaml.Node]:
        found = self.pairs(node)
        for key in (key for key in found if key not in needed + optional):
            self.fail(found[key], f"unknown key {key!r}{suggestion(key, needed + optional)}")
        for key in (key for key in needed if key not in found):
            self.fail(node, f"{key} is missing")
        return found

    def matching(self, node: yaml.Node, pattern: str, what: str) -> str:
        if not re.fullmatch(pattern, text := self.text(node), re.ASCII):
            self.fail(node, f"expected {what}, and found {text!r:.60}")
        return text

    def whole(self, node: yaml.Node | None, default: int = 0) -> int:
        return default if node is None else int(self.matching(node, r"\d{1,15}", "a whole number"))

    def switch(self, node: yaml.Node | None) -> bool:
        return node is not None and SWITCHES[self.matching(node, f"(?i){'|'.join(SWITCHES)}", "true or false").lower()]

    def chosen_by(self, node: yaml.Node) -> ChosenBy:
        return _CHOSEN_BY[self.matching(node, "|".join(_CHOSEN_BY), "rule, model or measure")]

    def name(self, node: yaml.Node) -> Ref:
        return Ref(self.matching(node, r"\w+(\.pack|\.rows)?", "the name of a stage"))

    def axes(self, node: yaml.Node | None) -> tuple[AxisName, ...]:
        return tuple(AxisName(self.matching(item, r"[ik]\d\d?", "an axis, such as i0")) for item in self.items(node))

    def blocking(self, found: dict[str, yaml.Node]) -> Blocking | None:
        get = found.get
        if "threads" not in found:
            for key in (key for key in _BLOCKING_KEYS if key in found):
                self.fail(found[key], f"{key} needs threads")
            return None
        if len(counts := [self.whole(item) for item in self.items(found["threads"])]) != 2:
            self.fail(found["threads"], "expected the threads down and across, such as [8, 32]")
        name = self.matching(found["instruction"], r"[\w.]+", "an instruction") if "instruction" in found else ""
        staged = self.whole(get("depth")), self.whole(get("buffers"), 1), name, self.switch(get("swizzled"))
        return Blocking(counts[1], counts[0], self.whole(get("width"), 1), *staged)

    def nest(self, node: yaml.Node) -> NestChoice:
        get = (found := self.fields(node, ("stage",), _NEST_KEYS + _PACKING_KEYS + _BLOCKING_KEYS)).get
        packing = self.whole(get("panels")), self.switch(get("copied")), self.whole(get("row_panels"))
        return NestChoice(
            self.name(found["stage"]),
            Form(self.axes(get("across")), self.axes(get("down")), *packing),
            self.whole(get("rows"), 1),
            self.whole(get("vectors"), 1),
            "outer" not in found or self.matching(found["outer"], "rows|columns", "rows or columns") == "rows",
            self.whole(get("unroll"), 1),
            self.switch(get("rolled")),
            self.switch(get("prefetch")),
            self.blocking(found),
        )

    def kernel(self, node: yaml.Node) -> KernelChoice:
        found = self.fields(node, ("task", "nests"))
        sizes = self.pairs(found["task"])
        for axis in (axis for axis in sizes if not re.fullmatch(r"i(0|[1-9][0-9]?)", axis)):
            self.fail(sizes[axis], f"a task has sizes along the axes i0, i1 and so on, not {axis!r:.60}")
        if not (nests := tuple(map(self.nest, self.items(found["nests"])))):
            self.fail(node, "a kernel has at least one nest")
        return KernelChoice(tuple((int(axis[1:]), self.whole(size)) for axis, size in sizes.items()), nests)

    def keyed(self, node: yaml.Node | None, second: str, *rest: str) -> Iterator[tuple[Key, dict[str, yaml.Node], int]]:
        lines: dict[Key, int] = {}
        for item in self.items(node):
            found = self.fields(item, ("content", second, "target", "numerics", *rest))
            parts = (found[name] for name in ("content", second, "target", "numerics"))
            key = Key(*(self.matching(part, r"[\w ,.=+-]*", "a key as ocannlc wrote it") for part in parts))
            if lines.setdefault(key, line := item.start_mark.line + 1) != line:
                self.fail(item, f"this entry has the same key as the one on line {lines[key]}")
            yield key, found, line

    def lock(self, root: yaml.Node) -> Lock:
        pairs = root.value if isinstance(root, yaml.MappingNode) else ()
        version = next((value for key, value in pairs if key.value == "version"), None)
        if version is not None and self.text(version) != str(VERSION):
            self.fail(
                version, f"this ocannlc reads lock files of version {VERSION}, not {version.value}; upgrade ocannlc"
            )
        top, lock = self.fields(root, ("version", "subgraphs"), ("budgets",)), Lock()
        for key, found, line in self.keyed(top["subgraphs"], "layouts", "chosen_by", "stages", "inlined", "kernels"):
            stages, inlined = (tuple(map(self.name, self.items(found[part]))) for part in ("stages", "inlined"))
            choices = Choices(stages, inlined, tuple(map(self.kernel, self.items(found["kernels"]))))
            lock.subgraphs[key] = Locked(choices, self.chosen_by(found["chosen_by"]), line)
        for key, found, line in self.keyed(top.get("budgets"), "budget", "chosen_by", "recomputed", "thrifty"):
            stated = self.whole(found["recomputed"]), self.switch(found["thrifty"])
            lock.budgets[key] = Recomputation(*stated, self.chosen_by(found["chosen_by"]), line)
        return lock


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
        root = composed(path, MAX_BYTES) if os.path.lexists(path) else None
    return Lock() if root is None else _Reader(path).lock(root)


def update_lock(path: PathLike, change: Callable[[Lock], Lock]) -> None:
    """It is read afresh, so that what other builds have added meanwhile stays. With nothing new it is not written."""
    with _turn_in(os.path.dirname(os.path.realpath(path))):
        if (new := change(old := read_lock(path))) != old:
            with writing(path) as file:
                file.write("".join(f"{line}\n" for line in _lines(new)).encode())
