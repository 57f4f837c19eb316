"""The errors that users can cause. Anything else that is raised is a bug."""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec


class Error(Exception):
    """A problem with what ocannlc was given, described for the person who gave it."""

    exit_status = 2


class ShapeError(Error):
    """Sizes conflict, or nothing determines them."""


class ConfigError(Error):
    """A setting, a profile or an option is wrong."""


class FormatError(Error):
    """A file is damaged, too new, or not of the kind expected."""


class InputError(Error):
    """A model or an array is missing, or does not fit."""


class UnsupportedError(Error):
    """The request is valid, but this version or this machine cannot serve it."""

    exit_status = 3


class CheckError(Error):
    """A result differs from what was expected."""

    exit_status = 1


class InconclusiveError(Error):
    """A measurement is too noisy to decide by."""

    exit_status = 4


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: its nearest valid spelling, or else the choices."""
    from difflib import get_close_matches

    choices = sorted(known)
    if nearest := get_close_matches(word, choices, n=1):
        return f"; did you mean {nearest[0]!r}?"
    if not choices:
        return "; there are none"
    return f"; choose from {', '.join(choices[:20])}{', ...' if len(choices) > 20 else ''}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def listed(names: Sequence[str], most: int = 10) -> str:
    """The first names with commas between them, and the number of the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


EXTRA_MODULES = {"onnx": "onnx", "opencl": "pyopencl", "cuda": "pycuda", "mpi": "mpi4py", "torch": "torch"}


def require_extra(extra: str, purpose: str) -> None:
    if find_spec(EXTRA_MODULES[extra]) is None:
        raise UnsupportedError(f"{purpose} needs the {extra} extra: pip install 'ocannlc[{extra}]'")
