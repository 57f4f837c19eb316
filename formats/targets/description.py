"""A machine as the cost model sees it, and the YAML file that can replace any part of that."""

from collections.abc import Callable
from dataclasses import replace

from ocannlc.formats.config.keys import number_in
from ocannlc.formats.errors import ConfigError, suggestion
from ocannlc.formats.files import PathLike
from ocannlc.formats.frozen import frozen
from ocannlc.formats.targets.machine import Cpu

VERSION = 1


@frozen
class Machine:
    """The defaults suit server cores of the last ten years. None is timed, so schedules repeat."""

    cpu: Cpu
    # As `cpu.target` would name it.
    target: str = "host"
    vector_ports: float = 2.0
    load_ports: float = 2.0
    latency: float = 4.0
    gather_cycles: float = 1.5
    l2_bytes_per_cycle: float = 32.0
    far_bytes_per_cycle: float = 6.0
    launch_cycles: float = 3000.0
    straggle: float = 0.08


# key: its least and greatest value, and its meaning
_CPU_KEYS = {
    "registers": (4, 64, "vector registers that a tile may use"),
    "l1_bytes": (1 << 10, 1 << 30, "a core's first-level data cache"),
    "l2_bytes": (1 << 10, 1 << 34, "a core's second-level cache"),
}
_RATE_KEYS = {
    "vector_ports": (0.1, 64, "vector operations that start each cycle"),
    "load_ports": (0.1, 64, "vector loads that start each cycle"),
    "latency": (1, 1000, "cycles for a multiply-add"),
    "gather_cycles": (0.1, 1000, "for each lane of a gather or a scatter"),
    "l2_bytes_per_cycle": (0.01, 4096, "from the second-level cache"),
    "far_bytes_per_cycle": (0.01, 4096, "from beyond it"),
    "launch_cycles": (0, 1e9, "to start and join the threads of a kernel"),
    "straggle": (0, 16, "the share of a task that the last thread runs alone"),
}
KEYS = _CPU_KEYS | _RATE_KEYS


def read_machine(path: PathLike, target: str, describe_target: Callable[[str], Cpu]) -> Machine:
    """What the file leaves out is the target's. Its own `target` takes the place of `host`."""
    from ocannlc.formats.config.yaml_files import read_keys

    values, named_at = {}, ""
    for key, text, line in read_keys(path):
        where, text = f"{path}, line {line}", text.strip()
        if key == "version":
            if text != str(VERSION):
                raise ConfigError(f"{where}: this ocannlc reads version {VERSION}, not {text}")
        elif key == "target":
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
    lines = {
        f"version: {VERSION}": "",
        f"target: {machine.target}": f"{cpu.tune}, with vectors of {cpu.vector_bytes} bytes",
    }
    lines |= {f"{key}: {getattr(cpu, key)}": meaning for key, (*_, meaning) in _CPU_KEYS.items()}
    lines |= {f"{key}: {getattr(machine, key):g}": meaning for key, (*_, meaning) in _RATE_KEYS.items()}
    return "".join(f"{line:<28}# {meaning}\n" if meaning else f"{line}\n" for line, meaning in lines.items())
