"""Keeps arithmetic in the standard float mode: rounding to nearest, with subnormals.

The mode belongs to a thread, and a new thread inherits it. `torch.set_flush_denormal` changes it, and so does loading
a library that was linked with `-ffast-math`. Generated code, NumPy and Python's own floats all obey it.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_LEAST_NORMAL = sys.float_info.min
_NEGLIGIBLE = sys.float_info.epsilon / 8
# More than any system's `fenv_t`.
_ENVIRONMENT_BYTES = 256


def is_standard() -> bool:
    """Tells the mode by its effects, which is much quicker than asking the C library."""
    keeps_subnormals = _LEAST_NORMAL * 0.5 > 0.0
    return keeps_subnormals and 1.0 + _NEGLIGIBLE == 1.0 - _NEGLIGIBLE


@cache
def _c_library() -> Any:
    import ctypes

    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def reset() -> None:
    """Puts this thread in the standard mode."""
    if is_standard():
        return
    import ctypes

    library = _c_library()
    if sys.platform == "win32":
        library._fpreset()
    else:
        # FE_DFL_ENV is a macro: the address of a constant on macOS, and -1 on Linux.
        library.fesetenv(library._FE_DFL_ENV if sys.platform == "darwin" else ctypes.c_void_p(-1))


def in_standard_mode(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a function so that it runs in the standard mode, and then restores its caller's."""

    @wraps(function)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> R:
        if is_standard():
            return function(*arguments, **keywords)
        import ctypes

        library, callers = _c_library(), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
        library.fegetenv(callers)
        try:
            reset()
            return function(*arguments, **keywords)
        finally:
            library.fesetenv(callers)

    return guarded
