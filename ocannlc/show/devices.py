"""The devices of this machine, for `ocannlc devices`."""

import json
from dataclasses import asdict

from ocannlc.formats.errors import ConfigError, UnsupportedError
from ocannlc.runtime.gpu.devices import RUNNING_BACKENDS, choose_device, devices_of
from ocannlc.runtime.gpu.driver import Device
from ocannlc.show.tables import columns


class Survey:
    """Of one back end or, with None, of all. Finding no device at all is an error that gives each one's reason."""

    def __init__(self, backend: str | None, wanted: str) -> None:
        if backend == "cpu":
            raise ConfigError("the cpu back end has no devices; `ocannlc machine` describes the processor")
        self.devices: list[Device] = []
        self.chosen: list[Device] = []
        self.problems: list[str] = []
        for name in (backend,) if backend else RUNNING_BACKENDS:
            try:
                self.devices += devices_of(name)
                self.chosen.append(choose_device(name, wanted))
            except UnsupportedError as error:
                self.problems.append(f"{name}: {error}")
        if not self.devices:
            raise UnsupportedError(self.problems[0] if backend else "\n  ".join(["there is no device", *self.problems]))

    def to_json(self) -> str:
        records = []
        for device in self.devices:
            fields = asdict(device)
            records.append(fields.pop("gpu") | fields | {"chosen": device in self.chosen})
        return json.dumps(records, indent=2) + "\n"

    def _cells(self, device: Device) -> list[str]:
        mark, gpu, memory = "*" if device in self.chosen else "", device.gpu, f"{device.memory_bytes >> 20} MiB"
        cells = mark, gpu.backend, device.number, device.name, device.kind, gpu.arch, device.units, memory
        return [*map(str, cells), device.driver]

    def table(self) -> str:
        headings = "", "backend", "device", "name", "kind", "arch", "units", "memory", "driver"
        lines = columns([headings, *map(self._cells, self.devices)], "<<><<<>><")
        return "\n".join([*lines, *([""] if self.problems else []), *self.problems, ""])
