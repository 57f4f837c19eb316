"""Runs a model file. It is the user's code, so its failures are shown in the user's terms."""

import ast
import inspect
import linecache
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from ocannlc.formats.errors import Error, InputError, suggestion
from ocannlc.formats.file_guard import noting_what_code_reads
from ocannlc.formats.files import reading
from ocannlc.formats.ir.graph import Graph
from ocannlc.formats.targets import float_mode
from ocannlc.formats.terminal import unescaped
from ocannlc.lang.call_sites import is_ours
from ocannlc.lang.collect import collect

_MODULE = "__model__"


def _typed(name: str, text: str, parameter: inspect.Parameter | None) -> object:
    """A `-D` value, as the type that `main` declares or defaults to, or else as a Python literal."""
    declared = "" if parameter is None else getattr(parameter.annotation, "__name__", parameter.annotation)
    if parameter is not None and parameter.annotation is parameter.empty:
        declared = type(parameter.default).__name__
    if str(declared).endswith(" | None") and text != "None":
        declared = str(declared).removesuffix(" | None")
    words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    try:
        if declared == "bool":
            return {**words, "1": True, "0": False}[text.lower()]
        if declared in ("int", "float", "str"):
            return {"int": int, "float": float, "str": str}[declared](text)
    except (KeyError, ValueError):
        raise InputError(f"-D {name}={text}: main expects {name} to be of type {declared}") from None
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    return text


def _arguments(main: Callable[..., object], defines: Mapping[str, object]) -> dict[str, object]:
    parameters = inspect.signature(main).parameters
    named = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for name in defines:
        if name not in named and not takes_any:
            raise InputError(f"-D {name}: main has no such parameter{suggestion(name, named)}")
    if missing := [name for name, p in named.items() if p.default is p.empty and name not in defines]:
        raise InputError(f"main needs {' '.join(f'-D {name}=...' for name in missing)}")
    return {k: _typed(k, v, named.get(k)) if isinstance(v, str) else v for k, v in defines.items()}


def _flush_output() -> None:
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()


@contextmanager
def _output_to_errors() -> Iterator[None]:
    """The descriptor moves too, because child processes write to it directly."""
    with ExitStack() as restore:
        _flush_output()
        # Either stream may be closed.
        with suppress(OSError):
            restore.callback(os.close, saved := os.dup(1))
            restore.callback(os.dup2, saved, 1)
            os.dup2(2, 1)
        restore.callback(_flush_output)
        with redirect_stdout(plain := unescaped(sys.stderr)), redirect_stderr(plain):
            yield


@contextmanager
def _users_code(path: Path) -> Iterator[None]:
    """Lets the file import its neighbours, and keeps its prints out of the IR."""
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        with _output_to_errors(), noting_what_code_reads():
            yield
    except (Exception, SystemExit) as error:
        walked = traceback.walk_tb(error.__traceback__)
        theirs = [(f, line) for f, line in walked if not is_ours(f) and f.f_globals["__name__"] != "contextlib"]
        frames = "".join(traceback.StackSummary.extract(theirs).format()).rstrip()
        if isinstance(error, Error):
            raise type(error)(f"{error}\n{frames}".rstrip()) from None
        last = "".join(traceback.format_exception_only(error)).rstrip()
        raise InputError("\n".join(filter(None, (f"{path} failed:", frames, last)))) from None
    finally:
        # The file, or a library that it imports, may have changed it.
        float_mode.reset()
        with suppress(ValueError):
            sys.path.remove(folder)


def run_model_file(path: Path, defines: Mapping[str, object]) -> Graph:
    with reading(path) as file:
        source = file.read()
    # Origins and names are read from the source's lines, and this process may have run an earlier edit of it.
    linecache.checkcache()
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = str(path)
    with _users_code(path):
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    if not callable(main := getattr(module, "main", None)):
        raise InputError(f"{path} must define main(), which returns the model's outputs by name")
    arguments = _arguments(main, defines)
    with _users_code(path):
        outputs = main(**arguments)
    return collect(outputs)
