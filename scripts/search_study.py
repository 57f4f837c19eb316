"""Measures the schedule search, for docs/reference/scheduling.md. Run it with nothing else running.

  search_study.py cases              what inlining, one stored site and fission each win
  search_study.py model AFFINE...    the cost model's error, kernel by kernel
  search_study.py measure AFFINE...  `model` against a minute of `measure`
  search_study.py memory AFFINE      a step in half of its arena, and in the least

AFFINE is a file that `ocannlc lower` wrote.
"""

import math
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
from race.runner import peak_resident_mib

import ocannlc as oc
from ocannlc import driver, nn
from ocannlc.bench.calibration import clock_rate
from ocannlc.bench.timing import in_turns, median_seconds
from ocannlc.check.comparison import Tolerance, check_outputs
from ocannlc.formats.codec.irfile import open_unit
from ocannlc.formats.config.settings import Request, resolve
from ocannlc.formats.ir.unit import Unit
from ocannlc.passes.schedule.dataflow import Flow
from ocannlc.passes.schedule.model import CpuModel, machine_of
from ocannlc.passes.schedule.rewrites import rewritten
from ocannlc.passes.schedule.search.branch_and_bound import Strategy
from ocannlc.passes.schedule.search.entries import Scheduler
from ocannlc.passes.schedule.search.locking import Locking
from ocannlc.passes.schedule.search.planning import Plan, Planner
from ocannlc.passes.schedule.tuning.neighbours import Move, applied
from ocannlc.runtime.inputs import random_inputs
from ocannlc.runtime.native import NativeProgram

BUDGET = 60
ROUNDS = 30


def loaded(scheduled: Unit[Any]) -> NativeProgram:
    settings = resolve(Request(), scheduled.settings)
    return driver.native(driver.codegen(scheduled, settings), settings)


def scheduled(affine: Unit[Any], **keys: object) -> Unit[Any]:
    return driver.schedule(affine, resolve(Request({k.replace("_", "."): v for k, v in keys.items()}), affine.settings))


def raced(programs: Sequence[NativeProgram]) -> tuple[list[float], list[float]]:
    """Each one's median in ms, and the median of its time over the first's, from interleaved rounds."""
    inputs = random_inputs(programs[0].entries[0], seed=0)
    first, *others = (program(**inputs) for program in programs)
    for outputs in others:
        check_outputs(outputs, first, Tolerance())
    timers = {n: partial(median_seconds, partial(program, **inputs), 0.02) for n, program in enumerate(programs)}
    times = [1e3 * np.array(seconds) for seconds in in_turns(timers, ROUNDS, pause=0.002).values()]
    return [median(each) for each in times], [median(np.divide(each, times[0])) for each in times]


def other_way_round(planner: Planner, plan: Plan) -> Plan:
    """The subgraph's first stage is the site in question."""
    return applied(planner, plan, Move(site=planner.subgraph.names[0]))


def as_one_kernel(planner: Planner, plan: Plan) -> Plan:
    (cheapest, *_) = planner.fusion(plan.arrangement, plan.arrangement.call).as_one_kernel()
    return applied(planner, plan, Move((cheapest.choice,)))


def cases() -> None:
    x, weight = oc.input("x", "8|2048"), oc.param("w", output=2048)
    image = oc.input("x", "4|58,58,32")
    product = oc.einsum("ik; kj => ij", oc.input("a", "512,512"), oc.input("b", "512,512"))
    studied: dict[str, tuple[oc.Tensor, Callable[[Planner, Plan], Plan]]] = {
        "inlining": (oc.relu(oc.einsum("4*i, j => i, j", product)), other_way_round),
        "one stored site": (nn.conv2d(oc.tanh(image), "conv", 32, padded=False), other_way_round),
        "fission": (nn.layer_norm(weight @ x, "norm"), as_one_kernel),
    }
    for name, (model, alternative) in studied.items():
        settings = resolve(Request())
        affine = driver.lower(driver.shapes(driver.frontend(model, settings, {}, None), settings, {}), settings)
        costs = CpuModel(machine_of(settings), settings.whole("threads"), reorder=True)
        flows = [rewritten(Flow.of(affine.program, entry, costs)) for entry in affine.program.entries]
        scheduler = Scheduler(affine.program, flows, costs, Strategy(), Locking())
        ((placed,),) = scheduler.outcome().subgraphs
        chosen, solution = scheduled(affine), placed.solution
        other = scheduler.outcome({solution.key: alternative(solution.planner, solution.plan)}).program
        (ours, theirs), (_, ratio) = raced([loaded(chosen), loaded(replace(chosen, program=other))])
        estimate = other.search.cost / chosen.program.search.cost
        print(
            f"{name}: chosen {ours:.3g} ms, the other way {theirs:.3g} ms: {ratio:.2f} times, estimated {estimate:.2f}"
        )


def empty_call_seconds() -> float:
    program = oc.compile(oc.input("x", "1") + 1)
    assert isinstance(program, NativeProgram)
    return median(program.time_kernels(0, [np.zeros(1, np.float32)])[0] for _ in range(1000))


def model_error(paths: Sequence[str]) -> None:
    print("| Program | Kernels | Measured over estimated | Error of a kernel | Worst |")
    for path in paths:
        program = loaded(scheduled(open_unit(path)))
        call, runs = program.bind(random_inputs(program.entries[0], seed=0)), []
        for _ in range(10):
            hertz = clock_rate()
            runs += [np.array(program.time_kernels(*call)) * hertz for _ in range(8)][2:]
        # Python's call of each kernel is no part of it.
        measured = np.maximum(np.median(runs, axis=0) - empty_call_seconds() * hertz, 1)
        estimated = np.array([kernel.cycles for kernel in program.unit.program.plans[0].kernels if not kernel.setup])
        ratios = measured / estimated
        error = np.average(np.abs(np.log(ratios)), weights=measured)
        worst = max(ratios[measured >= 0.02 * measured.sum()], key=lambda ratio: abs(math.log(ratio)), default=math.nan)
        whole = measured.sum() / estimated.sum()
        print(
            f"| {Path(path).stem} | {len(ratios)} | {whole:.2f} | {math.expm1(error):.0%} | {worst:.2f} |", flush=True
        )


def against_measure(paths: Sequence[str]) -> None:
    print("| Program | Leaves | Scored | model, s | measure, s | Timed | model, ms | measure, ms | Ratio |")
    ratios = []
    for path in paths:
        affine, units, seconds = open_unit(path), [], []
        for search in ("model", "measure"):
            start = time.monotonic()
            units.append(scheduled(affine, schedule_search=search, schedule_budget=BUDGET))
            seconds.append(time.monotonic() - start)
        (by_model, by_measure), (_, ratio) = raced(list(map(loaded, units)))
        first, timed = units[0].program.search, units[1].program.search.timed
        note = " (the same schedule)" * (units[0].program.entries == units[1].program.entries)
        ratios.append(1 / ratio)
        print(
            f"| {Path(path).stem} | {first.space:,} | {first.scored / first.space:.1%} | {seconds[0]:.1f} | "
            f"{seconds[1]:.0f} | {timed} | {by_model:.3g} | {by_measure:.3g} | {ratios[-1]:.2f}{note} |",
            flush=True,
        )
    print(f"geometric mean of model over measure: {geometric_mean(ratios):.3f}")


def _steps(path: str) -> tuple[float, list[float]]:
    """In a process of its own: its peak resident MiB, and its first losses."""
    program = oc.load(path)
    inputs = random_inputs(program.entries[0], seed=0)
    losses = [float(next(iter(program(**inputs).values())).mean()) for _ in range(4)]
    return peak_resident_mib(), losses


def memory(path: str) -> None:
    def arena(unit: Unit[Any]) -> int:
        return max(entry.transient_bytes(unit.program.threads) for entry in unit.program.entries)

    units = {"none": scheduled(affine := open_unit(path))}
    units |= {
        str(budget): scheduled(affine, memory_budget=budget) for budget in (arena(units["none"]) // 2, "minimize")
    }
    programs, fresh = list(map(loaded, units.values())), []
    with tempfile.TemporaryDirectory() as folder:
        for program in programs:
            program.save(stored := f"{folder}/step.ocir")
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                fresh.append(pool.apply(_steps, (stored,)))
    print("| memory.budget | Arena, MiB | Resident, MiB | ms | Ratio | Largest change in a loss |")
    for (budget, unit), (resident, losses), taken, ratio in zip(units.items(), fresh, *raced(programs), strict=True):
        change = np.abs(np.divide(losses, fresh[0][1]) - 1).max()
        print(f"| {budget} | {arena(unit) / 2**20:.1f} | {resident:.0f} | {taken:.0f} | {ratio:.2f} | {change:.0e} |")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["cases"]:
            cases()
        case ["model", *files] if files:
            model_error(files)
        case ["measure", *files] if files:
            against_measure(files)
        case ["memory", file]:
            memory(file)
        case _:
            sys.exit(__doc__)
