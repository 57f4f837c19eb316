"""YAML as users write it. Scalars stay text, so that each key's own rule decides what `off` means."""

import re
from collections.abc import Iterator
from typing import Any, NoReturn

import yaml

from ocannlc.formats.config.keys import KEYS, YAML_VERSION
from ocannlc.formats.errors import ConfigError
from ocannlc.formats.files import PathLike, reading

MAX_BYTES = 1 << 20
MAX_DEPTH = 8
# Aliases let a small file spell out any number of them.
MAX_KEYS = 1000

# Text pasted from a page often has these, where YAML needs a plain space.
_ODD_SPACE = re.compile(r"^[ \t\w.-]*:?([^\S\x00-\x7f])", re.MULTILINE)
# What the parser says, and what that means to someone who wrote a glob or a Windows path.
_PLAINER = {
    "'\\t'": "YAML takes spaces, not tabs",
    "alias": "a value that starts with * needs quotes, unless it names an &anchor above",
    "escape": "a backslash in double quotes starts an escape; use single quotes",
}


def line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def refuse(node: yaml.Node, problem: str) -> NoReturn:
    raise ConfigError(f"{node.start_mark.name}, line {line_of(node)}: {problem}")


class _Loader(yaml.BaseLoader):
    def __init__(self, data: bytes, path: PathLike, takes_aliases: bool) -> None:
        super().__init__(data)
        self.name, self.takes_aliases = str(path), takes_aliases

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        if node.tag.rpartition(":")[2] not in ("str", "map", "seq"):
            refuse(node, "YAML tags are not allowed")
        if is_alias and not (self.takes_aliases or isinstance(node, yaml.ScalarNode)):
            refuse(node, "YAML aliases are not allowed")
        return node


def composed(path: PathLike, most_bytes: int = MAX_BYTES, *, takes_aliases: bool) -> yaml.Node | None:
    """The file's tree of nodes, unless it is empty."""
    with reading(path) as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise ConfigError(f"{path} is larger than {most_bytes >> 20} MiB, the limit for such a YAML file")
    if odd := _ODD_SPACE.search(text := data.decode("utf-8-sig", "replace")):
        line = text.count("\n", 0, odd.end()) + 1
        raise ConfigError(f"{path}, line {line}: U+{ord(odd[1]):04X} only looks like a space; type a plain one")
    try:
        root = _Loader(data, path, takes_aliases).get_single_node()
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        told = f"{error.context} {error.problem}"
        problem = next((plain for sign, plain in _PLAINER.items() if sign in told), error.problem)
        raise ConfigError(f"{path}, line {line}: {problem}") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply") from None
    return None if root is None or root.value == "" else root


def _leaves(node: yaml.Node, prefix: str) -> Iterator[tuple[str, str | list[str], int]]:
    if isinstance(node, yaml.ScalarNode) and prefix:
        yield prefix, node.value, line_of(node)
    elif isinstance(node, yaml.MappingNode) and (node.value or not prefix) and prefix.count(".") < MAX_DEPTH:
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or not key.value:
                refuse(node, "a key must be plain text")
            yield from _leaves(value, f"{prefix}.{key.value}" if prefix else key.value)
    elif prefix and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        yield prefix, [item.value for item in node.value], line_of(node)
    else:
        refuse(node, f"{prefix} takes one value" if prefix else "expected `key: value`")


def read_keys_and_lists(path: PathLike) -> Iterator[tuple[str, str | list[str], int]]:
    """Each key of a file but `version`, with its value and its line. Nested keys are dotted, and `{}` is a list."""
    root, lines = composed(path, takes_aliases=True), dict[str, int]()
    for key, value, line in _leaves(root, "") if root else ():
        if len(lines) == MAX_KEYS:
            raise ConfigError(f"{path} has more than {MAX_KEYS} keys, the limit for a YAML file")
        if key in lines:
            raise ConfigError(f"{path}, line {line}: {key} is already set on line {lines[key]}")
        lines[key] = line
        if key != "version":
            yield key, value, line
        elif value != str(YAML_VERSION):
            raise ConfigError(f"{path}, line {line}: this ocannlc reads version {YAML_VERSION}, not {value}")


def read_keys(path: PathLike) -> Iterator[tuple[str, str, int]]:
    """As `read_keys_and_lists`, for a file in which each key has one value."""
    for key, value, line in read_keys_and_lists(path):
        if not value and any(known.startswith(f"{key}.") for known in KEYS):
            # A group whose keys are all commented out.
            continue
        if not isinstance(value, str):
            raise ConfigError(f"{path}, line {line}: {key} takes one value")
        yield key, value, line
