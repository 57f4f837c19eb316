"""Where a weight's values come from. Nothing here needs NumPy: `weights.py` reads them."""

from typing import Literal

import xxhash

from ocannlc.formats.frozen import frozen

INLINE_LIMIT = 1024
"""The most bytes of one tensor that an IR file holds itself."""


@frozen
class Inline:
    """Little-endian cells in row-major order."""

    cells: bytes


@frozen
class Stored:
    """Cells like `Inline`'s, at an offset in a file."""

    path: str
    offset: int
    digest: str


@frozen
class Filled:
    value: int | float


@frozen
class Drawn:
    """`centre + scale * z`, with z standard normal or uniform in [-1, 1).

    `shapes` sets the key from the seed and the weight's name. With `per_fan_in` it also divides the
    scale by the square root of the input row's size.
    """

    distribution: Literal["uniform", "normal"]
    scale: float
    centre: float = 0.0
    per_fan_in: bool = False
    key: int = 0


Data = Inline | Stored | Filled | Drawn


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def stream_key(seed: int, name: str) -> int:
    return xxhash.xxh3_64_intdigest(f"{seed}:{name}".encode())


# Cell n of the random stream `key` mixes `key + n * STREAM_STEP` by SplitMix64's finaliser: for each
# pair, x ^= x >> shift, then x *= multiplier. Its top 24 bits are a fraction in [0, 1).
STREAM_STEP = 0x9E3779B97F4A7C15
STREAM_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
STREAM_BITS = 24
