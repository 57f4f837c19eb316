"""The page is built as a tree and never from strings, so that whatever users wrote can only be text."""

from collections.abc import Iterable, Mapping, Sequence
from xml.etree.ElementTree import Element

from ocannlc.show.tables import printable

Content = Element | str
Line = Mapping[str, Content]
"""The cells of one line of a table, by the headings of their columns."""


def tag(name: str, /, *children: Content, **attributes: str | float) -> Element:
    """In an attribute's name, `_` stands for `-`, and a last one is dropped."""
    element = Element(name)
    for key, value in attributes.items():
        element.set(key.rstrip("_").replace("_", "-"), printable(value) if isinstance(value, str) else f"{value:.1f}")
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        else:
            element.text = (element.text or "") + printable(child)
    return element


def table(caption: str, alignments: str, lines: Sequence[Line]) -> Element:
    """Each line's first cell is its heading. `alignments` has `<` or `>` for each column."""

    def line_of(cells: Iterable[Content], scope: str) -> Element:
        made = tag("tr")
        for number, (cell, side) in enumerate(zip(cells, alignments, strict=True)):
            made.append(tag("th", cell, scope=scope) if scope == "col" or not number else tag("td", cell))
            if side == ">":
                made[-1].set("class", "number")
        return made

    body = tag("tbody", *(line_of(line.values(), "row") for line in lines))
    whole = tag("table", tag("caption", caption), tag("thead", line_of(lines[0].keys(), "col")), body)
    # A wide table scrolls by itself, and the keyboard can reach it.
    return tag("div", whole, class_="scrolls", tabindex="0", role="group", aria_label=caption)


def folded(summary: str, content: Element) -> Element:
    return tag("details", tag("summary", summary), content)
