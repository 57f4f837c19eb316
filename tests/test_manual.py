"""The manual's examples run, and its tables are true."""

import inspect
import io
import re
from pathlib import Path

import einops
import numpy as np
import pytest

import ocannlc as oc
from ocannlc import nn
from ocannlc.formats.codec.irfile import read_unit
from ocannlc.runtime.reference.program import ReferenceProgram
from tests.support import ROOT, TARGETS, ocannlc, shell, tool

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


def squeezed(text):
    """Whole lines, whatever their tabs and spaces."""
    return "".join(f"\n{' '.join(line.split())}" for line in text.splitlines() if line.strip()) + "\n"


@pytest.fixture
def follow(monkeypatch, capfd):
    """Saves the files that a page tells its reader to save, and runs its console sessions. Returns the last output."""

    def output_of(command):
        program, _, arguments = command.partition(" ")
        if program == "export":
            for setting in arguments.split():
                monkeypatch.setenv(*setting.split("="))
            return ""
        # `check` forks, which is not safe in a process that has run other tests.
        if program == "ocannlc" and not re.search("^check|[|>]", arguments):
            assert not ocannlc(arguments)
            return "".join(capfd.readouterr())
        done = shell(command)
        return done.stdout + done.stderr

    def follow(page):
        for name, text in re.findall(r"(?s)Save\sthis\sas\s`(\S+)`:\n\n```\w+\n(.*?)```", PAGES[page]):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        for step in re.split(r"(?m)^\$ ", "".join(blocks(page, "console")))[1:]:
            command, shown = step.split("\n", 1)
            printed = output_of(command)
            for excerpt in re.split(r"(?m)^\.\.\.$", shown):
                assert squeezed(excerpt) in squeezed(printed), f"`{command}` prints something else now; update {page}"
        return printed

    return follow


@pytest.mark.skipif("x86-64-v3" not in TARGETS, reason="the pages run AVX2 code")
@pytest.mark.parametrize("page", ["docs/tour.md", "docs/guides/tune.md"])
def test_commands_print_the_schedules_that_a_page_shows(follow, page):
    follow(page)


def test_the_deployed_model_gives_the_same_bits_in_c(follow):
    tool("cc")
    printed = follow("docs/guides/deploy.md")
    assert np.float32(printed) == oc.load("model.ocir")(x=np.eye(1, 784))["logits"][0, 0]


def test_the_gate_fails_once_its_model_changes(follow):
    follow("docs/guides/gate-ci.md")
    assert "scorer" in Path("report.html").read_text(encoding="utf-8")
    model = Path("checks/scorer/model.py")
    model.write_text(model.read_text().replace("nn.softmax", "nn.log_softmax"))
    shell("ocannlc check checks", status=1)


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


@pytest.mark.parametrize("page", PAGES)
def test_the_source_paths_that_a_page_names_exist(page):
    folders = "ocannlc|passes|formats|profiles|scripts|tests|fixtures|docs|.github|schedule|lower|codegen"
    paths = re.findall(rf"(?<![\w/.])(?:{folders})/[\w./-]*\w", re.sub(r"\]\(.*?\)", "", PAGES[page]))
    # The guides have their reader create these.
    paths = set(paths) - {"passes/schedule/rewrites/reciprocals.py", "ocannlc/runtime/gpu/NAME.py"}
    assert not [path for path in paths if not (ROOT / path).exists() and not (ROOT / "passes" / path).exists()]


@pytest.mark.parametrize("page", PAGES)
def test_a_name_is_in_the_file_where_a_page_puts_it(page):
    for name, path in re.findall(r"`(\w+)(?:\(\))?`,?\sin\s`(\w+/[\w/]+\.py)`", PAGES[page]):
        assert re.search(rf"\b{name}\b", (ROOT / path).read_text(encoding="utf-8")), f"{name} in {path}"


def test_the_steps_of_a_matmul_name_real_functions():
    steps = re.findall(r"(?m)^\| \d+ \| `(\S+)`, (.*?) \|", PAGES["docs/architecture.md"])
    assert steps
    for path, names in steps:
        defined = re.findall(r"(?:def|class) (\w+)", (ROOT / "passes" / path).read_text(encoding="utf-8"))
        assert set(re.findall(r"[`.](\w+)", names)) <= set(defined), path


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"]({page})" not in PAGES["README.md"]] == ["README.md"]


def test_the_text_example_runs():
    (text,) = (block for block in blocks("docs/reference/formats.md", "text") if block.startswith("ocannlc("))
    program = ReferenceProgram(read_unit(io.BytesIO(text.encode()), "the example"))
    np.testing.assert_array_equal(program(x=np.ones((4, 20)))["y"], np.full((4, 10), 10))


def signature(function):
    """As nn.md writes it: with no types, and with a default that is a function by its name."""
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))


def test_nn_has_the_signatures_that_its_page_shows():
    shown = dict(re.findall(r"^\| `(\w+)(\(.*?\))` \|", PAGES["docs/reference/nn.md"], re.MULTILINE))
    assert shown == {name: signature(getattr(nn, name)) for name in nn.__all__}
