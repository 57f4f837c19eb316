"""What the Python stack says about an operation: the user's line, and the words that the model has for it."""

import linecache
import os
import re
import sys
from types import FrameType

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.graph import Origin

_ASSIGNMENT = re.compile(r"\s*(\w+) = ")
_SAYS_NOTHING = ("x", "y", "out", "main", "forward")


@frozen
class CallSite:
    origin: Origin
    # The name of the `nn` layer or the ONNX node that the operation is part of.
    layer: str = ""
    # What it is for: a function such as `softmax`, or else the variable that its line assigns.
    purpose: str = ""


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "ocannlc"


def _source_line(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno)


def _purpose(frame: FrameType) -> str:
    assigned = _ASSIGNMENT.match(_source_line(frame))
    words = [assigned[1] if assigned else "", "" if is_ours(frame) else frame.f_code.co_name]
    return next((word for word in words if word.isidentifier() and word not in _SAYS_NOTHING), "")


def call_site() -> CallSite:
    """The origin is the innermost line of the user's own code. The layer is the innermost that was given a name."""
    frame, layer, purpose = sys._getframe(), "", ""
    while is_ours(frame):
        if not layer and frame.f_globals["__name__"].startswith("ocannlc.nn"):
            if isinstance(name := frame.f_locals.get("name"), str):
                layer, purpose = name, purpose or _purpose(frame)
            elif frame.f_code.co_name[0].isalpha():
                purpose = frame.f_code.co_name
        if not frame.f_back:
            return CallSite(Origin("the command line"), layer, purpose)
        frame = frame.f_back
    origin = Origin(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}", _source_line(frame).strip()[:200])
    return CallSite(origin, layer, purpose if layer else purpose or _purpose(frame))
