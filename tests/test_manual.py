"""The manual's examples run, and its tables are true."""

import inspect
import io
import re

import einops
import numpy as np
import pytest

import ocannlc as oc
from ocannlc import nn
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.runtime.reference.program import ReferenceProgram
from tests.support import ROOT

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_examples(page):
    source = "\n".join(blocks(page, "python"))
    assert "assert " in source
    exec(compile(source, page, "exec"), {})


@pytest.mark.parametrize(
    "row", re.findall(r"^\| `(oc\..*?)` \| `(.*?)` \| `?(.*?)`? ?\|$", PAGES["docs/guides/language.md"], re.MULTILINE)
)
def test_equivalents(row):
    draw = np.random.default_rng(0)
    arrays = {
        name: draw.integers(-9, 9, shape).astype("f4") for name, shape in {"a": (4, 6), "b": (6, 3), "v": 6}.items()
    }
    got = oc.compile(eval(row[0], {"oc": oc} | {name: oc.constant(array) for name, array in arrays.items()}))()["out"]
    for other in filter(None, row[1:]):
        np.testing.assert_array_equal(got, eval(other, vars(einops) | {"np": np} | arrays), strict=True)


def prose(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def anchors(path):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall("(?m)^#+ (.*)", prose(path.read_text(encoding="utf-8")))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    here = ROOT / page
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub("`.*?`", "", prose(PAGES[page]))):
        target = here.parent / path if path else here
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_text_example_runs():
    program = ReferenceProgram(
        read_unit(io.BytesIO(blocks("docs/reference/formats.md", "text")[0].encode()), "the example")
    )
    np.testing.assert_array_equal(program(x=np.ones((4, 20)))["y"], np.full((4, 10), 10))


def signature(function):
    """As nn.md writes it: with no types, and with a default that is a function by its name."""
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))


def test_nn_has_the_signatures_that_its_page_shows():
    shown = dict(re.findall(r"^\| `([a-z]\w*)(\(.*?\))` \|", PAGES["docs/reference/nn.md"], re.MULTILINE))
    assert shown == {name: signature(getattr(nn, name)) for name in nn.__all__}
