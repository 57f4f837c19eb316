"""Verdicts on fixtures, and the JUnit XML that CI services read."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from ocannlc.formats.errors import InputError
from ocannlc.formats.file_guard import updating
from ocannlc.formats.files import PathLike, is_stream, reading, writing

Status = Literal["pass", "fail", "error", "skip"]

# status: (its element, the attribute that counts it)
_MARKS = {"fail": ("failure", "failures"), "error": ("error", "errors"), "skip": ("skipped", "skipped")}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Verdict:
    name: str
    status: Status
    detail: str
    exit_status: int
    seconds: float = 0.0


def _text(text: str) -> str:
    """XML has no way to write these characters, not even as entities."""
    return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text)


def _require_replaceable(path: PathLike) -> None:
    """A report is first written before the fixtures are read, when it is not yet known which files they need."""
    if os.path.exists(path) and not is_stream(path):
        with updating(), reading(path) as file:
            if (start := file.read(1024).strip()) and b"<testsuite" not in start:
                raise InputError(f"--junit {path} would overwrite a file that is not a JUnit report")


def write_junit(verdicts: Sequence[Verdict], suite_name: str, path: PathLike) -> None:
    _require_replaceable(path)
    counts = {count: str(sum(v.status == status for v in verdicts)) for status, (_, count) in _MARKS.items()}
    totals = {"name": suite_name, "tests": str(len(verdicts)), "time": f"{sum(v.seconds for v in verdicts):.3f}"}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", totals | counts)
    for verdict in verdicts:
        name, detail = _text(verdict.name), _text(verdict.detail)
        case = ElementTree.SubElement(suite, "testcase", name=name, classname=suite_name, time=f"{verdict.seconds:.3f}")
        if verdict.status in _MARKS:
            ElementTree.SubElement(case, _MARKS[verdict.status][0], message=detail.partition("\n")[0]).text = detail
        else:
            ElementTree.SubElement(case, "system-out").text = detail
    ElementTree.indent(root)
    with writing(path) as file:
        ElementTree.ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)
