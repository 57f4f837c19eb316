"""Verdicts on fixtures, and the JUnit XML that CI services read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from ocannlc.formats.files import PathLike, writing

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


def write_junit(verdicts: Sequence[Verdict], suite_name: str, path: PathLike) -> None:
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
