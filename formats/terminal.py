"""Names come from users' files, so the control characters in them are spelled out before a terminal can obey them."""

import io
import re
from typing import TextIO

# C0 and C1 controls but for tab and newline, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Python, JSON and YAML all read these escapes, so text that is data keeps its meaning."""
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


class EscapingStream(io.TextIOWrapper):
    """Writes to the same descriptor as another stream, through `printable`."""

    def __init__(self, stream: TextIO) -> None:
        descriptor = io.FileIO(stream.fileno(), "w", closefd=False)
        super().__init__(io.BufferedWriter(descriptor), stream.encoding, stream.errors, line_buffering=True)
        self.plain = stream

    def write(self, text: str) -> int:
        super().write(printable(text))
        return len(text)


def unescaped(stream: TextIO) -> TextIO:
    """For what controls the terminal on purpose: a progress bar, or a model's own prints."""
    return stream.plain if isinstance(stream, EscapingStream) else stream
