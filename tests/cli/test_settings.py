import json
import os
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest

import ocannlc as oc
from ocannlc.formats.codec.irfile import open_unit
from ocannlc.formats.config.keys import KEYS
from ocannlc.formats.config.settings import Request, resolve
from tests.support import ROOT, shell, write

SUM = "ocannlc frontend --einsum 'i=>0' --operand 4"


def test_each_source_outranks_those_below_it(monkeypatch):
    for number, name in enumerate(("file_profile", "environment_profile", "command_profile")):
        write(f"{name}.yaml", f"seed: {2 * number + 1}")
    Path("deep").mkdir()
    monkeypatch.chdir("deep")
    request = {}
    steps = [
        lambda: None,
        lambda: write("../ocannlc.yaml", "profile: file_profile.yaml"),
        lambda: write("../ocannlc.yaml", "seed: 2\nprofile: file_profile.yaml"),
        lambda: monkeypatch.setenv("OCANNLC_PROFILE", "../environment_profile.yaml"),
        lambda: monkeypatch.setenv("OCANNLC_SEED", "4"),
        lambda: request.update(profile="../command_profile.yaml"),
        lambda: request.update(keys={"seed": 6}),
    ]
    for seed, step in enumerate(steps):
        step()
        assert resolve(Request(**request)).whole("seed") == seed


SOURCES = ("file profile", "file", "environment profile", "environment", "command profile", "command")


def seeded(source, seed, inherited=()):
    """The settings of a command that is given its seed in this way. Each profile has it from one that it extends."""
    write("base.yaml", f"seed: {seed}")
    profile = write("mine.yaml", "extends: base.yaml")
    write("ocannlc.yaml", {"file profile": f"profile: {profile}", "file": f"seed: {seed}"}.get(source, ""))
    variables = {"environment profile": {"OCANNLC_PROFILE": profile}, "environment": {"OCANNLC_SEED": str(seed)}}
    requests = {"command profile": Request(profile=profile), "command": Request({"seed": seed})}
    with mock.patch.dict(os.environ, variables.get(source, {})):
        return resolve(requests.get(source, Request()), inherited)


@pytest.mark.parametrize("earlier", SOURCES)
def test_down_the_pipe_the_higher_rank_wins_or_else_the_later_command(earlier):
    first = seeded(earlier, 1)
    for later in SOURCES:
        wins = SOURCES.index(later) >= SOURCES.index(earlier)
        assert seeded(later, 2, first.recorded_after([])).whole("seed") == (2 if wins else 1), later
        used = first.recorded_after(["shapes"])
        if wins and later.startswith("command"):
            with pytest.raises(oc.ConfigError, match="`shapes` has already used 1"):
                seeded(later, 2, used)
        else:
            with warnings.catch_warnings(record=True, action="always") as caught:
                assert (seeded(later, 2, used).whole("seed"), len(caught)) == (1, wins), later


def test_the_nearest_config_file_counts_and_its_paths_start_from_it(monkeypatch, tmp_path):
    Path("a/b").mkdir(parents=True)
    write("ocannlc.yaml", "seed: 1\nthreads: 77")
    write("a/ocannlc.yaml", "seed: 2\ncpu.machine: ours.yaml\nprofile: ~/mine.yaml")
    write("mine.yaml", "train.warmup: 3")
    write("a/b/ocannlc.yml", "seed: 3")
    monkeypatch.chdir("a/b")
    done = shell("ocannlc config", HOME=str(tmp_path))
    shown = {key: rest for key, *rest in map(str.split, done.stdout.splitlines())}
    assert shown["seed"] == ["2", "file", f"{tmp_path}/a/ocannlc.yaml"]
    assert (shown["threads"][1], shown["train.warmup"][0]) == ("default", "3")
    assert shown["cpu.machine"][0] == f"{tmp_path}/a/ours.yaml"
    assert done.stderr.count("ocannlc.yml is not read") == 1

    Path("ocannlc.yaml").symlink_to("gone.yaml")
    with pytest.raises(oc.InputError, match=r"cannot read .*ocannlc\.yaml"):
        resolve(Request())


def test_config_gives_values_and_sources():
    write("mine.yaml", "extends: reproducible\nschedule: {search: none}")
    write("ocannlc.yaml", "seed: 4")
    shown = json.loads(shell("ocannlc config --json --profile mine.yaml", OCANNLC_THREADS="3").stdout)
    assert shown["seed"] == {"value": 4, "source": "file ocannlc.yaml"}
    assert shown["numerics.reorder"] == {"value": False, "source": "profile reproducible"}
    assert shown["schedule.search"] == {"value": "none", "source": "profile mine.yaml"}
    assert shown["threads"] == {"value": 3, "source": "environment OCANNLC_THREADS"}


def test_settings_travel_with_their_rank():
    pipe = f"{SUM} --set threads=5 --profile performance | ocannlc shapes --set threads=7 | ocannlc lower"
    done = shell(f"{pipe} | ocannlc schedule --profile reproducible | ocannlc show --json", OCANNLC_THREADS="2")
    settings = json.loads(done.stdout)["settings"]
    assert (settings["threads"], settings["schedule.search"], settings["numerics.reorder"]) == (7, "model", False)


def test_a_key_that_a_pass_has_used_cannot_change():
    shell(f"{SUM} | ocannlc shapes -o shaped.ocir")
    assert "`shapes` has already used 0" in shell("ocannlc lower shaped.ocir --set seed=1", 2).stderr
    done = shell("ocannlc lower shaped.ocir | env -u OCANNLC_SEED ocannlc show --json", OCANNLC_SEED="1")
    assert "warning" in done.stderr
    assert json.loads(done.stdout)["settings"]["seed"] == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_save_it(encoding):
    text = "---\r\n# tuned\r\nschedule:\r\n  budget: 1e1 # s\r\nnumerics.reorder: off\r\nthreads: '08'\r\n"
    text += "train:\r\n  # lr: 0.1\r\n"
    Path("ocannlc.yaml").write_bytes(text.encode(encoding))
    chosen = resolve(Request()).chosen
    assert [chosen[key].value for key in ("schedule.budget", "numerics.reorder", "threads")] == [10.0, False, 8]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("schedule:\n  serch: none", "line 2: unknown setting 'schedule.serch'; did you mean 'schedule.search'"),
        ("schedule.search: modle", "did you mean 'model'"),
        ("threads: 0", "a whole number from 1"),
        ("seed: 1\nseed: 2", "line 2: seed is already set on line 1"),
        ("schedule:\n\tsearch: none", "line 2: YAML takes spaces, not tabs"),
        ("seed: !!python/object/apply:os.getpid []", "tags are not allowed"),
        ("threads: [1, 2]", "threads takes one value"),
        ("a: &a\n  b: *a", "takes one value"),
        ("profile: fast", "there is no profile or file 'fast'"),
        ("profile: loop.yaml", "the profile loop.yaml extends itself"),
        ("thread: {}", "thread takes one value"),
        ("version: 2", "reads version 1, not 2"),
        ('"": &a {"": *a}', "a key must be plain text"),
        ("train.learning_rate: 1", "did you mean 'train.lr'"),
        ("train:\n  max_grad_norm: 1", "did you mean 'train.clip_norm'"),
        ("num_threads: 1", "did you mean 'threads'"),
        ("search: none", "did you mean 'schedule.search'"),
        ("budget: 5", "did you mean 'schedule.budget' or 'memory.budget'"),
        ("numerics: off", "did you mean 'numerics.reorder'"),
        ("extends: performance", "by `profile:` in a config file"),
        ("precision.weights: *.bias=f32", r"line 1: a value that starts with \* needs quotes"),
        ('cache.dir: "C:\\Users"', "use single quotes"),
        ("seed: 1\n# caf\xe9", "line 2: this is not UTF-8"),
    ],
)
def test_a_mistake_in_a_file_is_fatal(text, message):
    Path("ocannlc.yaml").write_text(text, "latin-1")
    write("loop.yaml", "extends: loop.yaml")
    with pytest.raises(oc.ConfigError, match=message):
        resolve(Request())


@pytest.mark.parametrize(
    ("variable", "meant"),
    [
        ("OCANNLC_THREAD", "THREADS"),
        ("ocannlc_threads", "THREADS"),
        ("OCANNLC_SEARCH", "SCHEDULE_SEARCH"),
        ("Ocannlc_Profile", "PROFILE"),
    ],
)
def test_an_unknown_variable_is_fatal(variable, meant, monkeypatch):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(oc.ConfigError, match=f"variable {variable}; did you mean 'OCANNLC_{meant}'"):
        resolve(Request())


def test_a_setting_that_was_edited_in_ir_is_checked():
    header = "ocannlc(format_version=1, stage='graph', passes=[])"
    write("graph.txt", f"{header}\nsetting(key='numerics.reorder', value='off', rank=6, source='me')")
    with pytest.raises(oc.FormatError, match="is 'off', and should be False"):
        open_unit("graph.txt")


def test_a_mistake_in_a_flag_or_a_variable_is_fatal_even_where_it_is_outranked(monkeypatch):
    assert "did you mean 'threads'" in shell("ocannlc config --set thraeds=2", 2).stderr
    monkeypatch.setenv("OCANNLC_SCHEDULE_SEARCH", "mesure")
    with pytest.raises(oc.ConfigError, match=r"environment OCANNLC_SCHEDULE_SEARCH: .*did you mean 'measure'"):
        resolve(Request({"schedule.search": "none"}))


def manual_rows(pattern):
    found = re.findall(rf"(?m)^\| `({pattern})` \|(.*)\|$", (ROOT / "docs/reference/settings.md").read_text())
    return {name: [cell.strip() for cell in cells.split("|")] for name, cells in found}


def test_the_manuals_tables_are_the_schema():
    rows = manual_rows(r"(?!reproducible|performance)[\w.]+")
    assert sorted(rows) == sorted(KEYS)
    for name, (values, used_by, _) in rows.items():
        key, listed = KEYS[name], values.replace("`", "").split(", ")
        assert used_by.strip("`") == key.used_by, name
        if name not in ("threads", "cache.dir"):
            assert key.parse(listed[0]) == key.default(), name
        try:
            key.parse("?")
        except ValueError as expected:
            if choices := re.match("one of (.*)", str(expected)):
                assert listed == choices[1].split(", ")


def test_the_built_in_profiles_are_as_the_manual_says():
    rows = manual_rows("reproducible|performance")
    assert sorted(rows) == sorted(path.stem for path in ROOT.glob("profiles/*.yaml"))
    for name, cells in rows.items():
        chosen = resolve(Request(profile=name)).chosen.values()
        values = [str(setting.value).lower() for setting in chosen if setting.source == f"profile {name}"]
        assert values == [cell.strip("`") for cell in cells]
