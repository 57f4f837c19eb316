"""Options that several commands take together. A command gets each group as one value."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any

from ocannlc.cli import options
from ocannlc.formats.config.settings import Request
from ocannlc.formats.frozen import frozen


@frozen
class Passes:
    """The options of the passes from `frontend` to `schedule`."""

    defines: options.Defines = None
    dims: options.Dims = None
    of: options.Of = None
    wrt: options.Wrt = None
    optimizer: options.Optimizer = None
    backend: options.Backend = None
    search: options.Search = None
    budget: options.Budget = None
    lock: options.Lock = None
    locked: options.Locked = False

    def request(self, profile: str | None, sets: list[str] | None, config: str | None) -> Request:
        keys = {"backend": self.backend, "schedule_search": self.search, "schedule_budget": self.budget}
        return options.request(profile, sets, config, train_loss=self.of, train_optimizer=self.optimizer, **keys)


@frozen
class Trial:
    """The inputs of a program that is to be timed, and what its result is held to."""

    inputs: options.Inputs = None
    singles: options.Input = None
    random_inputs: options.RandomInputs = False
    input_seed: options.InputSeed = 0
    expect: options.Expect = None
    rtol: options.Rtol = None
    atol: options.Atol = None

    @property
    def seed(self) -> int | None:
        """Of the inputs that are not given. With no input given, all are random."""
        return self.input_seed if self.random_inputs or not (self.inputs or self.singles) else None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each group in the group's place."""
    groups: dict[str, Any] = {}
    shown: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(group := parameter.annotation):
            groups[parameter.name] = group
            shown += [
                parameter.replace(name=name, annotation=field.type, default=field.default)
                for name, field in group.__dataclass_fields__.items()
            ]
        else:
            shown.append(parameter)

    @wraps(command)
    def spread(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{key: values.pop(key) for key in group.__dataclass_fields__ if key in values})
        command(**values)

    spread.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    return spread
