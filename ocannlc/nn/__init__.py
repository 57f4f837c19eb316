"""Neural-network blocks, written in the public language. They double as its tutorial.

A block takes a tensor and a name, which prefixes its parameters' names. Images are
`batch|height,width,channels`, and a sequence's position is its last batch axis.
"""

import inspect
import typing

import ocannlc
from ocannlc.formats import errors
from ocannlc.nn.attention import *  # noqa: F403
from ocannlc.nn.basic import *  # noqa: F403
from ocannlc.nn.caching import KeyValueCache as KeyValueCache
from ocannlc.nn.convolution import *  # noqa: F403
from ocannlc.nn.normalisation import *  # noqa: F403
from ocannlc.nn.recurrent import *  # noqa: F403
from ocannlc.nn.transformer import *  # noqa: F403

# Every public function of those modules is a block, except these, which they only share among themselves.
_HELPERS = ("by_mode", "convert", "linear_like", "may_train", "tied_width")
__all__ = sorted(name for name, value in globals().items() if inspect.isfunction(value) and name not in _HELPERS)
__all__ += ["KeyValueCache"]

# Hidden from type checkers, which would otherwise accept any attribute.
if not typing.TYPE_CHECKING:

    def __getattr__(name: str) -> typing.NoReturn:
        hint = f"; write oc.{name}" if name in ocannlc.__all__ else errors.suggestion(name, __all__)
        raise AttributeError(f"module 'ocannlc.nn' has no attribute {name!r}{hint}")
