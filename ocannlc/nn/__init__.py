"""Neural-network blocks, written in the public language. They double as its tutorial.

A block takes a tensor and a name, which prefixes its parameters' names. Images are
`batch|height,width,channels`, and a sequence's position is its last batch axis.
"""

import inspect

from ocannlc.nn.attention import *  # noqa: F403
from ocannlc.nn.basic import *  # noqa: F403
from ocannlc.nn.convolution import *  # noqa: F403
from ocannlc.nn.normalisation import *  # noqa: F403
from ocannlc.nn.transformer import *  # noqa: F403

# Every public function of those modules is a block, except these, which they only share among themselves.
_HELPERS = ("by_mode", "linear_like", "may_train", "tied_width")
__all__ = sorted(name for name, value in globals().items() if inspect.isfunction(value) and name not in _HELPERS)
