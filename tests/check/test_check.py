"""`check`: it is green only if every fixture was compared, and was right."""

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.check.runner import Checker, exit_status
from ocannlc.check.stages import command_arguments
from ocannlc.formats.config.fixtures import find_fixtures, read_fixture
from ocannlc.formats.config.settings import Request
from ocannlc.formats.ir.text.document import show_text
from tests.support import CLASSIFIER, FIXTURES, shell, stages, write

DOUBLE = "import ocannlc as oc\ndef main(by=2.0):\n    return {'y': oc.input('x', 'n') * by}"
PLAIN = "source: model.py\ndims: {n: 3}\n"
FROM_FILES = "source: model.py\ninputs: arrays.npz\nexpect: arrays.npz\n"

# A compiler that turns `exp` into `tanh` along axes of more than 4.
MISCOMPILER = """
from dataclasses import replace
from ocannlc.cli.main import main
from ocannlc import driver

def wrong(stage):
    hit = lambda step: getattr(step, "function", "") == "exp" and max(stage.shape, default=0) > 4
    return replace(stage, body=tuple(replace(step, function="tanh") if hit(step) else step for step in stage.body))

def lower(unit, settings, right=driver.lower):
    unit = right(unit, settings)
    entries = tuple(replace(entry, stages=tuple(map(wrong, entry.stages))) for entry in unit.program.entries)
    return replace(unit, program=replace(unit.program, entries=entries))

driver.lower = lower
main()
"""


def fixture(name, text=PLAIN, model=DOUBLE, **arrays):
    (folder := Path(name)).mkdir(parents=True, exist_ok=True)
    (folder / "fixture.yaml").write_text(text, "utf-8")
    (folder / "model.py").write_text(model, "utf-8")
    if arrays:
        np.savez(folder / "arrays.npz", **arrays)
    return folder


def verdicts(done):
    return {name: status for status, name in (line.split(maxsplit=1) for line in done.stdout.splitlines())}


def test_each_fixture_gets_its_own_verdict_in_the_table_and_in_junit():
    x, main = np.arange(3.0), "import os, ocannlc as oc\ndef main():\n    "
    cases = {
        "a <right> & é": ("pass", "in 3 cells", fixture("all/a <right> & é", FROM_FILES, x=x, y=2 * x)),
        "wrong": ("fail", "got 4.0, expected 4.01", fixture("all/wrong", FROM_FILES, x=x, y=[0, 2, 4.01])),
        "loose": ("pass", "", fixture("all/loose", FROM_FILES + "rtol: 1e-2", x=x, y=[0, 2, 4.01])),
        "no output": ("error", "nothing would be checked", fixture("all/no output", FROM_FILES, x=x)),
        "nan": ("error", "nothing was compared", fixture("all/nan", PLAIN + "define: {by: nan}")),
        "lost": ("error", "cannot read", fixture("all/lost", PLAIN + "expect: absent.npz")),
        "exits": ("error", "exited with status 0", fixture("all/exits", model=main + "os._exit(0)")),
        "killed": ("error", "ended by a signal", fixture("all/killed", model=main + "os.kill(os.getpid(), 9)")),
        "raises": ("error", "\\x1b]]><b>", fixture("all/raises", model=main + "raise ValueError('\\x1b]]><b>')")),
        "elsewhere": ("skip", "metal", fixture("all/elsewhere", PLAIN + "set: {backend: metal}")),
    }
    done = shell("ocannlc check all all/wrong --junit out.xml", 1)
    assert verdicts(done) == {f"all/{name}": status for name, (status, *_) in cases.items()}
    assert "2 passed, 1 failed, 6 in error, 1 skipped" in done.stderr

    suite = ElementTree.parse("out.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["10", "1", "6", "1"]
    for (outcome,), name in ((case, case.get("name")) for case in suite):
        status, message, _ = cases[name.removeprefix("all/")]
        assert outcome.tag == {"pass": "system-out", "fail": "failure", "error": "error", "skip": "skipped"}[status]
        assert message in outcome.text


def test_a_skip_an_error_or_no_fixture_is_never_green():
    fixture("right")
    fixture("skipped", PLAIN + "set: {backend: metal}")
    fixture("broken", "sauce: model.py")
    Path("empty").mkdir()
    shell("ocannlc check right skipped", 3)
    shell("ocannlc check skipped --backend cpu --junit out.xml")
    shell("ocannlc check right skipped broken", 2)
    assert "no fixture.yaml in or under empty" in shell("ocannlc check right empty --junit out.xml", 2).stderr
    assert ElementTree.parse("out.xml").find("testsuite").get("errors") == "1"
    assert "cannot read absent" in shell("ocannlc check absent", 2).stderr


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_crash_or_a_bug_is_never_green(monkeypatch):
    checker, path = Checker(Request()), fixture("f") / "fixture.yaml"
    for fault, status in ((lambda _: os._exit(0), 2), (lambda _: 1 / 0, 70)):
        monkeypatch.setattr("ocannlc.check.runner.read_fixture", fault)
        assert (verdict := checker.verdict(path)).status == "error"
        assert exit_status([replace(verdict, exit_status=0), verdict]) == status


def test_linked_folders_are_searched_once():
    fixture("elsewhere/f")
    Path("all").mkdir()
    for link, target in (("all/linked", "../elsewhere"), ("all/loop", "."), ("all/twice", "../elsewhere/f")):
        Path(link).symlink_to(target)
    assert find_fixtures(["all"]) == [Path("all/linked/f/fixture.yaml")]


def test_a_fixture_that_hangs_ends_with_a_check_that_is_killed():
    fixture("f", model="import os, time\nos.kill(os.getppid(), 9)\ntime.sleep(60)\nprint('still here')")
    # The pipe stays open for as long as the fixture's process lives.
    assert "still here" not in shell("ocannlc check f 2>&1 | cat", 128 + 9).stdout


def judged(text, **keys):
    """In this process, to be quick."""
    verdict = Checker(Request(keys))._judged(fixture("f", text) / "fixture.yaml")
    return f"{verdict.status}: {verdict.detail}"


@pytest.mark.parametrize(
    ("more", "keys", "verdict"),
    [
        ("", {"backend": "cpu", "threads": 3, "precision.storage": "source"}, "pass"),
        ("", {"backend": "opencl"}, "skip: .*scheduled for cpu, so it cannot run on opencl"),
        ("", {"precision.storage": "e5m2"}, "skip: .*`lower` has already used source"),
        ("set: {numerics.reorder: off}", {}, "skip: .*`schedule` has already used True"),
        ("define: {by: 3}", {}, "error: .*too late for `define`"),
        ("goldens: [affine]", {}, "error: .*no earlier stage can be a golden"),
        ("weights: ../other.npz", {}, "error: .*has arrays that are not parameters: v; there are none"),
    ],
)
def test_ir_does_not_pass_for_what_it_is_too_late_to_do(more, keys, verdict):
    write("scheduled.txt", show_text(stages(oc.input("x", "3") + 1)[0][-1]))
    np.savez("other.npz", v=1)
    assert re.match(verdict, judged(f"source: ../scheduled.txt\n{more}", **keys))


def test_ir_brings_its_settings():
    write("square.py", "import ocannlc as oc\ndef main():\n    return oc.einsum('i=>', oc.param('w', output=3) ** 2)")
    shell("ocannlc frontend square.py --set backend=metal | ocannlc shapes | ocannlc grad --optimizer sgd -o step.ocir")
    assert re.match("skip: .*metal", judged("source: ../step.ocir"))
    assert judged("source: ../step.ocir", backend="cpu").startswith("pass")


def test_a_fixtures_atol_counts():
    fixture("f", x=[0.0], y=[0.1])
    assert [judged(f"{FROM_FILES}atol: {atol}")[:4] for atol in (0.2, 0.05)] == ["pass", "fail"]


def test_arrays_as_people_save_them():
    folder, x = fixture("mes données", FROM_FILES, DOUBLE.replace("'n'", "'2,3'")), np.arange(6).reshape(2, 3)
    np.savez_compressed(folder / "arrays.npz", x=np.asfortranarray(x, ">f8"), y=np.asfortranarray(2 * x, ">i4"))
    assert "in 6 cells" in shell("ocannlc check 'mes données'").stderr


def test_fixtures_do_not_see_each_others_modules():
    model = "import helper, ocannlc as oc\ndef main():\n    return {'y': oc.input('x', 'n') * helper.BY}"
    for by in (2, 3):
        write(fixture(f"by{by}", FROM_FILES, model, x=[1.0], y=[by]) / "helper.py", f"BY = {by}")
    Path("by3/fixture.yaml").rename("by3/Fixture.yml")
    assert "2 passed" in shell("ocannlc check .").stderr


def test_it_works_where_processes_cannot_fork():
    fixture("f")
    spawning = "from ocannlc.check import isolation; isolation.START_METHOD = 'spawn'; import ocannlc.__main__"
    assert "1 passed" in shell(f'python -c "{spawning}" check f').stderr


def test_update_writes_goldens_only_where_the_numbers_are_right():
    text, x = FROM_FILES + "goldens: [shaped, affine]\n", np.arange(3.0)
    folder = fixture("f", text, x=x, y=2 * x)
    assert "shaped.txt is missing" in shell("ocannlc check f", 1).stderr
    shell("ocannlc check f --update")
    assert "= 2.0" in Path("f/affine.txt").read_text()

    def files():
        return {path: path.read_bytes() for path in folder.iterdir() if path.name != "fixture.yaml"}

    before = files()
    write("f/fixture.yaml", text + "define: {by: 2.5}")
    shell("ocannlc check f --update", 1)
    shell("ocannlc check f --update --backend metal", 3)
    assert files() == before

    write("f/fixture.yaml", text + "define: {by: 2.00001}")
    assert re.search(
        r"affine.txt differs.*\n *-[^\n]*2\.0\n *\+[^\n]*2\.00001", shell("ocannlc check f", 1).stderr, re.S
    )
    shell("ocannlc check f --update")
    assert [path.name for path, data in sorted(files().items()) if data != before[path]] == ["affine.txt", "shaped.txt"]


def test_other_settings_cannot_promote_what_fails_under_the_fixtures_own():
    model = "import ocannlc as oc\ndef main():\n    return {'y': oc.param('w', output=4) + 1}"
    fixture("f", "source: model.py\nexpect: arrays.npz\ngoldens: shaped", model)
    np.savez("f/arrays.npz", **oc.compile("f/model.py", set={"seed": 1}, reference=True)())
    shell("ocannlc check f --update --set seed=1", 1)
    assert not Path("f/shaped.txt").exists()


def test_goldens_hold_in_any_folder_under_any_settings_and_line_ends():
    shutil.copytree(FIXTURES / "onnx_block", "é moved")
    golden = Path("é moved/affine.txt")
    golden.write_bytes(golden.read_text().replace("\n", " \r\n").encode("utf-8-sig"))
    shell("ocannlc check 'é moved' --profile reproducible --set threads=3", OCANNLC_SEED="5")


LOOKUP = """import ocannlc as oc
def main():
    places = oc.input("x", "3", dtype="i64")
    return oc.gather("t;s=>s", oc.param("table", output=9), places, along="t") * 2.0
"""


def test_goldens_depend_on_the_program_alone():
    text = "source: model.py\nset: {threads: 1}\ngoldens: [graph, shaped, affine, scheduled]"
    path, updating = fixture("f", text, LOOKUP) / "fixture.yaml", Checker(Request(), update=True)
    assert "updated" in updating._judged(path).detail
    write("f/model.py", "# A note.\n\n" + LOOKUP.replace("2.0", "2.0  # Another."))
    assert "updated" not in updating._judged(path).detail

    write("f/other.py", LOOKUP.replace("places", "rows"))
    write(path, text.replace("model.py", "other.py"))
    for golden in Path("f").glob("*.txt"):
        golden.write_text(re.sub(r"\b(\w*gather\w*)(?=[:\[,)\] ])", r"\1_renamed", golden.read_text()))
    assert Checker(Request())._judged(path).status == "pass"

    write("f/other.py", LOOKUP.replace("2.0", "3.0"))
    assert Checker(Request())._judged(path).detail.count("differs") == 4
    assert "updated" in updating._judged(path).detail


@pytest.mark.parametrize(
    ("steps", "sign", "verdict"),
    [
        (3, 1, "pass"),
        (2, 1, "fail: in main: in call 2: the update of w"),
        (3, -1, "fail: in main: in call 3: the update of w"),
    ],
)
def test_expect_names_weights_after_the_steps_however_small_they_are(steps, sign, verdict):
    model = "import ocannlc as oc\ndef main():\n    return oc.einsum('i;i=>', oc.param('w', 1.0), oc.input('x', '2'))"
    text = f"{FROM_FILES}steps: {steps}\ngrad: {{optimizer: sgd}}\nset: {{train.lr: 1e-5}}"
    folder = fixture("f", text, model, x=(x := np.array([1.0, 2.0])), w=1 - sign * 3e-5 * x)
    found = Checker(Request())._judged(folder / "fixture.yaml")
    assert f"{found.status}: {found.detail}".startswith(verdict)
    assert command_arguments(read_fixture(folder / "fixture.yaml"), "bench", Request()) == ["--random-inputs"]


@pytest.mark.parametrize(
    ("model", "more", "wrong"),
    [
        ("oc.exp(oc.input('x', 'n'))", "dims: {n: [3, 5]}", "in .*5: out"),
        ("oc.exp(oc.input('x', 'n'))", "dims: {n: [3, 5]}\ninputs: arrays.npz", "in .*5: out"),
        ("oc.with_updates(s := oc.param('s', output=5, trainable=False), {s: oc.exp(s)})", "", "the update of s"),
    ],
)
def test_every_variant_and_new_state_is_compared(model, more, wrong):
    fixture("f", f"source: model.py\n{more}", f"import ocannlc as oc\ndef main():\n    return {model}", x=np.ones(3))
    assert re.search(wrong, shell(f"python {write('planted.py', MISCOMPILER)} check f", 1).stderr)


def test_a_miscompile_shrinks_to_the_operation_and_size_that_show_it():
    fixture("f", "source: model.py\ndefine: {batch: 9}\ngrad: true", CLASSIFIER)
    assert "small/f still fails" in shell(f"python {write('planted.py', MISCOMPILER)} check f --shrink small", 1).stderr
    shutil.rmtree("f")
    assert re.findall(r"\]: (.*) = (\w*)", Path("small/f/program.txt").read_text()) == [("f32[5, 1]", "exp")]
    shell("python planted.py check small", 1)
    shell("ocannlc check small")


def test_a_wrong_expectation_shrinks_to_its_output_and_keeps_its_weights():
    shutil.copytree(FIXTURES / "onnx_block", "f")
    arrays = dict(np.load("f/arrays.npz"))
    arrays["y"][2, 3] += 1
    np.savez("f/arrays.npz", **arrays)
    Path("small/f").mkdir(parents=True)
    assert "so look at the model" in shell("ocannlc check f --shrink small", 1).stderr
    shutil.rmtree("f")
    assert "1 of 35 cells differ" in shell("ocannlc check small/f.2", 1).stderr


def test_scheduled_text_is_checked_against_its_source():
    fixture("f", "source: scheduled.txt")
    passes = "ocannlc frontend f/model.py | ocannlc shapes --dim n=9 | ocannlc lower | ocannlc schedule | ocannlc show"
    write("f/scheduled.txt", shell(passes).stdout.replace("2.0", "3.0", 1))
    assert "does not fail when it is compiled alone" in shell("ocannlc check f --shrink small", 1).stderr


def test_arguments_make_compile_and_bench_do_what_the_fixture_says():
    fixture("a b", FROM_FILES + "define: {by: 3}\nset: {threads: 3}\natol: 0.5", x=np.ones(7), y=np.full(7, 3.25))
    done = shell(
        """
        ocannlc check 'a b' --arguments compile | xargs -0 ocannlc compile -o f.ocir
        ocannlc check 'a b' --arguments bench | xargs -0 ocannlc bench f.ocir --seconds 0 --json
        """
    )
    assert '"threads": 3' in done.stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_fixture_files_as_people_save_them(encoding):
    lines = ["# A note", "source: 'my model.py'", "rtol: 1e-5", "dims:", "  n: 3, 4", "set: {numerics: {reorder: off}}"]
    lines += ["define: {widths: [8, a]}", "grad: {wrt: w*, of: y}", "goldens:", "- shaped"]
    (path := Path("fixture.yaml")).write_bytes("\r\n".join(lines).encode(encoding))
    found = read_fixture(path)
    assert (os.fspath(found.source), found.rtol, found.dims, found.wrt) == ("my model.py", 1e-5, {"n": [3, 4]}, ["w*"])
    assert (found.define, found.goldens) == ({"widths": "[8, 'a']"}, ["shaped"])
    assert found.keys == {"numerics.reorder": "off", "train.loss": "y"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("expcet: a.npz", "line 2: unknown key 'expcet'; did you mean 'expect'"),
        ("expcet: {}", "unknown key 'expcet'"),
        ("expect:", "expected one value"),
        ("steps: 0", "a whole number from 1"),
        ("steps: 2.5", "a whole number from 1"),
        ("rtol: inf", "a finite number"),
        ("atol: 1,5", "a finite number"),
        ("dims: n=3", "names with values"),
        ("dims: {n: 3.5}", "a whole number"),
        ("set: {thread: 2}", "line 2: unknown setting 'thread'; did you mean 'threads'"),
        ("grad: adam", "true, false, or any of"),
        ("grad: {optimizer: adan}", "did you mean 'adam'"),
        ("goldens: [afine]", "did you mean 'affine'"),
        ("goldens: [!!python/name:os.abort shaped]", "tags are not allowed"),
        ("goldens: [shaped]\nexpect: ./shaped.txt", "--update would overwrite it"),
        ("source: b.py", "source is already set on line 1"),
        ("version: 2", "reads version 1, not 2"),
        (
            "define:\n  a0: &a0 {x: 1, y: 1}\n"
            + "".join(f"  a{n + 1}: &a{n + 1} {{{', '.join(f'k{k}: *a{n}' for k in range(40))}}}\n" for n in range(6)),
            "more than 1000 keys",
        ),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_in_a_fixture_is_named(text, message):
    with pytest.raises(oc.ConfigError, match=message):
        read_fixture(Path(write("fixture.yaml", f"source: model.py\n{text}")))


@pytest.mark.parametrize("command", ["check step", "bench step/model.py --optimizer sgd --seconds 0 --expect rate.npz"])
def test_a_narrow_step_that_goes_uphill_is_not_green(command):
    Path("step").mkdir()
    np.savez("rate.npz", **{"train.lr": 1e-3})
    write("step/model.py", CLASSIFIER)
    write("step/fixture.yaml", "source: model.py\ngrad: {optimizer: sgd}")
    write(
        "uphill.py",
        """
        from ocannlc.cli.main import main
        from ocannlc.runtime.native import NativeProgram

        def run(self, *call, right=NativeProgram.run):
            before, results = self.weights["w1"], right(self, *call)
            self.weights["w1"] = 2 * before - self.weights["w1"]
            return results

        NativeProgram.run = run
        main()
        """,
    )
    shell(f"ocannlc {command} --set precision.storage=bf16")
    assert "the update of w1 is off" in shell(f"python uphill.py {command} --set precision.storage=bf16", 1).stderr
