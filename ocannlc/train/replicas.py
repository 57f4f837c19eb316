"""What must hold before several ranks train together."""

from collections.abc import Mapping
from dataclasses import replace

from ocannlc.formats.codec import binary
from ocannlc.formats.config.settings import Settings
from ocannlc.formats.errors import ConfigError, FormatError, InputError, counted
from ocannlc.formats.ir.data import digest
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.program import is_replica
from ocannlc.formats.ir.unit import Unit
from ocannlc.runtime.ranks import Ranks


def require_same(ranks: Ranks, facts: Mapping[str, object]) -> None:
    """Each fact's name is what the message calls it."""
    everyones = ranks.gathered(facts)
    with ranks.together():
        for number, theirs in enumerate(everyones if ranks.leads else ()):
            if differing := [name for name in facts if theirs.get(name) != facts[name]]:
                both = f"rank 0 has {facts[differing[0]]}, and rank {number} has {theirs.get(differing[0])}"
                raise InputError(f"the ranks must agree on {differing[0]}: {both}")


def _require_count(unit: Unit[Object], settings: Settings, count: int) -> None:
    # An object from before there was such a key has not recorded it, and `--set` cannot change what was built.
    built_for = unit.setting("train.replicas") or 1
    if settings.text("train.optimizer") == "none":
        return
    if is_replica(unit.program.source.entries) != (built_for != 1):
        raise FormatError(f"the step's entries are not those that `grad` makes for train.replicas={built_for}")
    if built_for != count:
        launch = "without mpiexec" if built_for == 1 else f"under `mpiexec -n {built_for}`"
        raise ConfigError(
            f"the step was built with train.replicas={built_for}, and is running on {counted(count, 'rank')}: "
            f"run it {launch}, or build it with train.replicas={count}"
        )


def settings_of_rank(unit: Unit[Object], settings: Settings, ranks: Ranks) -> Settings:
    """Checks that the step and the ranks fit. Unless someone chose a number of threads, each takes its share."""
    if ranks.count > 1:
        # Settings say where they came from, which does not matter here. Their values are compared later.
        header = binary.header(replace(unit, settings=()))
        require_same(ranks, {"the program": f"one with the checksum {digest(header)[:12]}"})
    with ranks.together():
        _require_count(unit, settings, ranks.count)
    if ranks.count == 1 or settings.threads:
        return settings
    return settings.with_value("threads", ranks.cores)
