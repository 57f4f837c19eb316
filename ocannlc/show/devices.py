"""The devices of this machine, for `ocannlc devices`."""

import json
from dataclasses import asdict
from typing import Any

from ocannlc.formats.errors import ConfigError, UnsupportedError
from ocannlc.runtime.gpu.devices import RUNNING_BACKENDS, choose_device, devices_of
from ocannlc.runtime.gpu.driver import Device
from ocannlc.show.tables import columns


def _cells(device: Device, is_chosen: bool) -> list[str]:
    gpu, memory = device.gpu, f"{device.memory_bytes >> 20} MiB"
    cells = gpu.backend, device.number, device.name, device.kind, gpu.arch, device.units, memory, device.driver
    return ["*" if is_chosen else "", *map(str, cells)]


def describe_devices(backend: str | None, wanted: str, *, as_json: bool) -> str:
    """The devices of one back end, or of all. Finding none is an error that gives each back end's reason."""
    if backend == "cpu":
        raise ConfigError("the cpu back end has no devices; `ocannlc machine` describes the processor")
    devices, chosen, problems = list[Device](), [], []
    for name in (backend,) if backend else RUNNING_BACKENDS:
        try:
            devices += devices_of(name)
            chosen.append(choose_device(name, wanted))
        except UnsupportedError as error:
            problems.append(f"{name}: {error}")
    if not devices:
        raise UnsupportedError(problems[0] if backend else "\n  ".join(["there is no device", *problems]))
    if as_json:
        records: list[dict[str, Any]] = [asdict(device) | {"chosen": device in chosen} for device in devices]
        return json.dumps([record.pop("gpu") | record for record in records], indent=2) + "\n"
    headings = "", "backend", "device", "name", "kind", "arch", "units", "memory", "driver"
    lines = columns([headings, *(_cells(device, device in chosen) for device in devices)], "<<><<<>><")
    return "\n".join([*lines, *([""] if problems else []), *problems, ""])
