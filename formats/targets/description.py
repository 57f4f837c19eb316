"""A machine as the cost model sees it, and the YAML file that can replace any part of that."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ocannlc.formats.config.keys import YAML_VERSION, number_in
from ocannlc.formats.errors import ConfigError, suggestion
from ocannlc.formats.file_guard import PathLike
from ocannlc.formats.targets.machine import Cpu


def _key(default: float, meaning: str, least: float = 0, most: float = 1e9) -> Any:
    return field(default=default, metadata={"key": (least, most, meaning)})


@dataclass(frozen=True)
class Machine:
    """Every constant of the CPU's cost model. The defaults suit server cores of the last ten years.

    None is timed when compiling, so schedules repeat.
    """

    cpu: Cpu
    # As `cpu.target` would name it.
    target: str = "host"

    vector_ports: float = _key(2.0, "vector operations that start each cycle", 0.1, 64)
    load_ports: float = _key(2.0, "vector loads that start each cycle", 0.1, 64)
    latency: float = _key(4.0, "cycles for a multiply-add", 1, 1000)
    chain_slowdown: float = _key(1.5, "of a function such as exp, whose operations wait for each other", 1)
    gather_cycles: float = _key(1.5, "for each lane of a gather or a scatter", 0.1, 1000)
    l2_bytes_per_cycle: float = _key(32.0, "from the second-level cache", 0.01, 4096)
    l3_bytes_per_cycle: float = _key(12.0, "from the third, for what a task has just touched", 0.01, 4096)
    l3_bytes: float = _key(32 << 20, "the size of that cache, for up to eight cores", most=1 << 34)
    far_bytes_per_cycle: float = _key(6.0, "for all other reads and writes", 0.01, 4096)
    launch_cycles: float = _key(3000.0, "to start and join the threads of a kernel")
    straggle: float = _key(0.2, "the share of a task that the last thread runs alone", most=16)

    task_cycles: float = _key(150, "for a thread to claim a task")
    nest_cycles: float = _key(40, "to enter a nest's loops")
    tile_cycles: float = _key(12, "to start and finish a register tile of a reduction")
    map_tile_cycles: float = _key(0.5, "the same for a tile of an elementwise stage")
    fold_cycles: float = _key(10, "to fold a vector's lanes into one number")
    miss_cycles: float = _key(30, "for the miss that starts each separate run of memory")
    shared_line_cycles: float = _key(90, "for a cache line that two threads write")
    aliasing_cycles: float = _key(1.07, "for each term of each row, where all rows share one cache set")

    guarded_loads: float = _key(3.0, "what a load with a bounds check is worth, in plain loads")
    guarded_term_loads: float = _key(7.0, "the same inside a reduction's loop, which the check cannot leave")
    transposing_loads: float = _key(10, "the same for a load that is transposed by shuffles")
    shuffling_loads: float = _key(2, "added for each vector whose lanes are shuffled in place of a gather")
    unaligned_loads: float = _key(1, "added to a product's vector load that straddles cache lines")
    strided_loads: float = _key(5, "added to a vector load whose next term is too far away to be prefetched")
    gapped_loads: float = _key(1, "added where it is near, but past lines that the tile does not use")
    irregular_gather: float = _key(2, "a gather whose lanes' places take a division, over an evenly spaced one")
    irregular_loads: float = _key(4, "added to a row's load whose terms have no fixed stride")
    far_row_loads: float = _key(24, "added where each term of a long sum's rows takes a new cache line")
    conflicting_row_loads: float = _key(30, "in its place, where those lines fall into few cache sets")
    unused_line_loads: float = _key(0.5, "added for each vector of a cache line that a tile leaves unused")

    load_interference: float = _key(0.1, "the share of a term's loads that its arithmetic does not hide", most=1)
    epilogue_interference: float = _key(0.3, "the same for the lesser of an epilogue's loads and arithmetic", most=1)
    exposed_fetch: float = _key(0.3, "the same for a product's fetches from beyond the cache", most=1)
    l1_fetch: float = _key(0.1, "the cost of the first-level cache, as a share of the second's", most=1)
    l2_fetch: float = _key(0.5, "the same for a nearly empty second-level cache", most=1)
    l1_share: float = _key(0.75, "the share of the first-level cache that an operand can stay in", most=1)
    reuse_saving: float = _key(0.9, "the share of a fetch that is saved if the last task made it too", most=1)
    mapped_pages: float = _key(1024, "the pages that a transpose can read in turns, and still find in the TLB", 1)
    window_overlap: float = _key(1.5, "what a task's windows read, over the task's share of a tensor", 1)

    transform_point_cycles: float = _key(0.35, "for each point of a Winograd transform, for each vector")
    transform_traffic: float = _key(1.25, "how often its result crosses the cache, written or read")
    one_vector_slowdown: float = _key(1.7, "of its product, if the register tile is one vector wide", 1)


# key: its least and greatest value, and its meaning
_CPU_KEYS = {
    "registers": (4, 64, "vector registers that a tile may use"),
    "l1_bytes": (1 << 10, 1 << 30, "a core's first-level data cache"),
    "l2_bytes": (1 << 10, 1 << 34, "a core's second-level cache"),
}
_COST_KEYS = {each.name: each.metadata["key"] for each in fields(Machine) if each.metadata}
KEYS = _CPU_KEYS | _COST_KEYS


def read_machine(path: PathLike, target: str, describe_target: Callable[[str], Cpu]) -> Machine:
    """What the file leaves out is the target's. Its own `target` takes the place of `host`."""
    from ocannlc.formats.config.yaml_files import read_keys

    values, named_at = {}, ""
    for key, text, line in read_keys(path):
        where, text = f"{path}, line {line}", text.strip()
        if key == "target":
            if target not in ("host", text):
                raise ConfigError(f"{where}: it describes {text}, and cpu.target is {target}")
            target, named_at = text, f"{where}: "
        elif key not in KEYS:
            raise ConfigError(f"{where}: unknown key {key!r}{suggestion(key.lower(), [*KEYS, 'target', 'version'])}")
        else:
            try:
                values[key] = float(number_in(*KEYS[key][:2])(text))
                if key in _CPU_KEYS and not values[key].is_integer():
                    raise ValueError("a whole number")
            except ValueError as expected:
                raise ConfigError(f"{where}: {key} is {text!r}; expected {expected}") from None
    try:
        cpu = describe_target(target)
    except ConfigError as error:
        raise ConfigError(f"{named_at}{error}") from None
    registers, l1, l2 = (int(values.pop(key, getattr(cpu, key))) for key in _CPU_KEYS)
    return Machine(replace(cpu, registers=registers, l1_bytes=l1, l2_bytes=l2), target, **values)


def show_machine(machine: Machine) -> str:
    cpu = machine.cpu
    rows = [("target", machine.target, f"{cpu.tune}, with vectors of {cpu.vector_bytes} bytes")]
    rows += [(key, getattr(cpu, key), meaning) for key, (*_, meaning) in _CPU_KEYS.items()]
    rows += [(key, f"{getattr(machine, key):.12g}", meaning) for key, (*_, meaning) in _COST_KEYS.items()]
    return f"version: {YAML_VERSION}\n" + "".join(
        f"{f'{key}: {value}':<32}# {meaning}\n" for key, value, meaning in rows
    )
