"""Lock files: what is replayed is what was chosen, and anything else is refused by name."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.formats.errors import CheckError
from ocannlc.formats.results.lock_files import read_lock, update_lock
from ocannlc.formats.results.locks import Key, Recomputation
from tests.support import CLASSIFIER, assert_close, inputs_for, shell, stages, write
from tests.support.programs import random_model

LOCK = Path("team.lock")


def network(widths=(64, 96, 64), prefix="", last=10):
    x = oc.input(f"{prefix}x", "96|40")
    for number, width in enumerate(widths):
        x = nn.gelu(nn.linear(nn.layer_norm(x, f"{prefix}norm{number}"), f"{prefix}dense{number}", width))
        x = nn.linear(x, f"{prefix}back{number}", 40)
    return nn.linear(x, f"{prefix}head", last)


def locking(model, locked=False, **keys):
    keys = {"threads": 2, "cpu_target": "x86-64-v3"} | keys
    (*_, affine, _), _ = stages(model, **keys | {"schedule_search": "none", "memory_budget": "none"})
    return driver.schedule(affine, stages(oc.input("x", "1"), **keys)[1], driver.ScheduleOptions(LOCK, locked)).program


def test_a_lock_replays_the_same_code_and_searches_nothing():
    write("model.py", CLASSIFIER)
    build = "ocannlc compile model.py --optimizer adam --lock 'my team.lock'"
    first = shell(f"{build} --emit llvm; cp 'my team.lock' first.lock").stdout
    assert shell(f"{build} --locked --search measure --emit llvm").stdout == first
    search = shell(
        f"{build} --locked | ocannlc show --json | grep -A9 '\"search\"'; cmp first.lock 'my team.lock'"
    ).stdout
    assert '"replay"' in search
    assert '"scored": 0' in search
    assert "no entry for" in shell(f"{build} -D batch=6 --locked; cmp first.lock 'my team.lock'", 1).stderr
    assert "needs --lock" in shell("ocannlc compile model.py --locked", 2).stderr
    assert "would overwrite" in shell(f"{build} -o 'my team.lock'", 2).stderr


@pytest.mark.parametrize("seed", range(600, 612))
def test_any_program_replays_exactly(seed):
    model, keys = random_model(seed)[0], {"threads": 1 + seed % 4, "numerics_reorder": seed % 2 == 0}
    searched, replayed = locking(model, **keys), locking(model, locked=True, **keys)
    assert repr(replace(replayed, search=None)) == repr(replace(searched, search=None))
    assert (replayed.search.chosen_by, replayed.search.cost) == ("replay", searched.search.cost)


def test_entries_go_by_content_so_an_edit_adds_only_its_own():
    locking(network())
    before = LOCK.read_text()
    assert locking(network(prefix="other_"), locked=True).search.chosen_by == "replay"
    with pytest.raises(CheckError, match=r"team.lock has no entry for \w+ to \w+ \(reading .*head_weight.*\) in main"):
        locking(network(last=11), locked=True)
    assert LOCK.read_text() == before
    locking(network(last=11))
    assert LOCK.read_text().startswith(before)
    assert LOCK.read_text().count("content:") == before.count("content:") + 1 > 1


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"threads": 3}, "threads=2, and the target is .*threads=3"),
        ({"cpu_target": "x86-64-v4"}, "locked for x86-64-v3"),
        ({"numerics_reorder": False}, "locked with reorder=true .* reorder=false"),
        ({"precision_compute": "native"}, "compute=f32.* compute=native"),
    ],
)
def test_other_targets_and_numerics_are_stale(keys, problem):
    locking(network((32,)))
    with pytest.raises(CheckError, match=f"a stale entry for .*{problem}"):
        locking(network((32,)), locked=True, **keys)


def test_a_missing_file_is_a_missing_entry():
    with pytest.raises(CheckError, match="no entry"):
        locking(network((32,)), locked=True)
    assert not LOCK.exists()


def test_the_fixed_rules_entries_give_way_to_a_search():
    locking(network((32,)), schedule_search="none")
    assert locking(network((32,))).search.chosen_by == "model"
    assert {entry.chosen_by for entry in read_lock(LOCK).subgraphs.values()} == {"model"}


def edited(pattern, new, **keys):
    model = nn.softmax(nn.linear(oc.input("x", "96|40"), "dense", 64))
    locking(model, **keys)
    text, count = re.subn(pattern, new, LOCK.read_text(), count=1)
    assert count
    LOCK.write_text(text)
    return model


def test_a_legal_edit_is_obeyed():
    model = edited(r"rows: \d+, (.*panels)", r"rows: 3, \1", cpu_target="host")
    assert locking(model, locked=True, cpu_target="host").entries[0].kernels[0].nests[0].tiling.rows == 3
    program, reference = (
        oc.compile(model, set={"threads": 2}, lock=LOCK, locked=True),
        oc.compile(model, reference=True),
    )
    assert_close(program(**inputs_for(program))["out"], reference(**inputs_for(program))["out"])


@pytest.mark.parametrize("locked", [False, True])
@pytest.mark.parametrize(
    ("pattern", "new", "reason"),
    [
        (r"rows: \d+, (.*panels)", r"rows: 12, \1", r"needs \d+ vector registers, and the target has 16"),
        (r"vectors: \d+(.*panels)", r"vectors: 1\1", "its operand lies in panels"),
        (r"task: \{.*\}", "task: {i1: 32}", "outside its task's tile"),
        (r"task: \{.*\}", "task: {i0: 500}", "tasks cannot be 500 long"),
        (r"across: \[i1\]", "across: [i7]", "names one that does not exist"),
        (r"panels: \d+", "panels: 7", "whole vectors of 8 lanes"),
        (r"(stages: .*?(\w+)\]\n  inlined: \[)", r"\1\2, ", "cannot be inlined: it is a result"),
        (r"inlined: \[.*\]", "inlined: []", "is neither inlined nor in a kernel"),
        (r"inlined: \[", "inlined: [nothing, ", "nothing is not among its `stages`"),
        (r"(    - \{stage.*\n)(    - \{stage.*\n)", r"\2\1", "the nests are, in order"),
        (r"unroll: \d+", "unroll: 99", "unrolled at most 16 times"),
        (r"rows: \d+", "rows: 0", "at least one row"),
    ],
)
def test_an_illegal_edit_is_refused_with_its_reason(pattern, new, reason, locked):
    model, before = edited(pattern, new), LOCK.read_text()
    with pytest.raises(oc.ConfigError, match=rf"team.lock, line \d+: the entry for .* is not legal: .*{reason}"):
        locking(model, locked=locked)
    assert LOCK.read_text() == before


def test_an_edit_cannot_reorder_a_reproducible_sum():
    model = edited(r"across: \[k0\], vectors: 2", "across: [k0], vectors: 4", numerics_reorder=False)
    with pytest.raises(oc.ConfigError, match=r"numerics\.reorder is false"):
        locking(model, numerics_reorder=False)


@pytest.mark.parametrize(
    ("pattern", "new", "problem"),
    [
        ("version: 1", "version: 2\nnews: 1", "line 2: .*version 1, not 2"),
        ("vectors:", "vector:", "did you mean 'vectors'"),
        (r"rows: \d+", "rows: six", "expected a whole number"),
        ("  inlined:", "  stages: []\n  inlined:", "stages is given twice"),
        ("  kernels:", "<<<<<<< ours\n  kernels:", r"line \d+"),
        ("inlined: ", "inlined: !!python/tuple ", "tags are not allowed"),
        (r"(?s)stages: (.*?)inlined: [^\n]*", r"stages: &all \1inlined: *all", "aliases are not allowed"),
        (r"(?s)(- content.*)", r"\1\1", "the same key as the one on line"),
        (r"(?s)  kernels:.*", "", "kernels is missing"),
    ],
)
def test_a_damaged_lock_is_refused_and_kept(pattern, new, problem):
    model, before = edited(pattern, new), LOCK.read_text()
    with pytest.raises(oc.ConfigError, match=problem):
        locking(model)
    assert LOCK.read_text() == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_lock_as_an_editor_saves_it_is_the_same_and_is_left_alone(encoding):
    first = locking(network((32,)))
    LOCK.write_bytes(saved := LOCK.read_text().replace("\n", "  # note\r\n").encode(encoding))
    assert locking(network((32,))).entries == first.entries
    assert LOCK.read_bytes() == saved


def test_builds_at_once_lose_none_of_each_others_entries():
    build = "ocannlc compile --einsum 'ij=>i' --operand $n,30 --lock team.lock --emit llvm -o /dev/null"
    shell(f"for n in 5 6; do {build} & done; wait")
    assert len(read_lock(LOCK).subgraphs) == 2

    both_have_read = threading.Barrier(2)

    def adding(name, lock):
        with suppress(threading.BrokenBarrierError):
            both_have_read.wait(0.3)
        return replace(lock, budgets=lock.budgets | {Key(name, "", "", ""): Recomputation(0, False, "model")})

    with ThreadPoolExecutor(2) as builds:
        list(builds.map(lambda name: update_lock(LOCK, partial(adding, name)), "ab"))
    assert len(read_lock(LOCK).budgets) == 2


@pytest.mark.parametrize("added", ["row_panels: 3", "row_panels: 8", "panels: 8"])
def test_a_copy_takes_no_packing(added):
    model = oc.einsum("ik; jk => ij", oc.input("a", "200,64"), oc.input("b", "96,64"))
    locking(model)
    LOCK.write_text(LOCK.read_text().replace(".pack,", f".pack, {added},"))
    with pytest.raises(oc.ConfigError, match=r"\.pack is itself a copy"):
        locking(model)


def test_an_exhaustive_search_replays_nothing_and_keeps_what_was_measured():
    model = edited("chosen_by: model", "chosen_by: measure")
    before, search = LOCK.read_text(), locking(model, schedule_search="exhaustive").search
    assert search.scored == search.space > 0
    assert LOCK.read_text() == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_comments_stay_with_their_entries(encoding):
    def choose(name, stages):
        entry = {Key(name, "1", "t", "n"): Recomputation(stages, False, "model")}
        update_lock(LOCK, lambda lock: replace(lock, budgets=lock.budgets | entry))

    choose("a", 1)
    choose("b", 2)
    text = LOCK.read_text().replace('- content: "b"', '# Tuned for 2 µs.\n- content: "b"')
    text = text.replace("recomputed: 1", "recomputed: 1  # why").replace("recomputed: 2", "recomputed: 2  # stays")
    LOCK.write_text(text, encoding, newline="\r\n")
    choose("a", 5)
    assert LOCK.read_text("utf-8") == text.replace("  recomputed: 1  # why", "# why\n  recomputed: 5")
    assert [entry.stages for entry in read_lock(LOCK).budgets.values()] == [5, 2]
