"""A unit is what an IR file holds: a program at some stage, its history and its settings."""

from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ocannlc.formats.codec.schema import FORMAT_VERSION
from ocannlc.formats.config import settings
from ocannlc.formats.config.settings import Setting
from ocannlc.formats.errors import FormatError, InputError
from ocannlc.formats.ir.origins import Origins
from ocannlc.formats.ir.program import without_blocks
from ocannlc.formats.ir.verifiers.verifying import require

if TYPE_CHECKING:
    from ocannlc.formats.ir.shaped import Entry

P = TypeVar("P")

# stage: (the pass that makes it, its module, its class, its verifier's module).
# They are imported by name, so that a command loads only the stages that it meets.
_STAGES = {
    "graph": ("frontend", "graph", "Graph", "graph"),
    "shaped": ("shapes", "shaped", "Shaped", "shaped"),
    "affine": ("lower", "affine", "Affine", "affine"),
    "scheduled": ("schedule", "scheduled", "Scheduled", "verifiers.legality"),
    "object": ("codegen", "objects", "Object", "objects"),
}
STAGES = tuple(_STAGES)


@dataclass(frozen=True)
class Unit(Generic[P]):
    program: P
    passes: tuple[str, ...]
    settings: tuple[Setting, ...]
    # Between `lower` and `codegen`, the shaped entries that the object is to be checked against.
    source: "tuple[Entry, ...]" = ()
    # From `shapes` on. A graph's nodes hold their own.
    origins: Origins = field(default_factory=dict, compare=False)
    # An object's weights, as its placements describe them.
    weights: memoryview = field(default=memoryview(b""), compare=False)

    @property
    def stage(self) -> str:
        return type(self.program).__name__.lower()

    def setting(self, key: str) -> object:
        """The value that it has recorded, if any."""
        return next((setting.value for setting in self.settings if setting.key == key), None)


def checked_version(version: object) -> int:
    if type(version) is not int or version < 1:
        raise FormatError(f"its format version is {version!r:.30}, which does not exist")
    if version > FORMAT_VERSION:
        raise FormatError(f"it has format version {version}, and only up to {FORMAT_VERSION} is known; upgrade ocannlc")
    return version


def program_class(stage: object) -> type[Any]:
    if not isinstance(stage, str) or stage not in _STAGES:
        raise FormatError(f"its stage is {stage!r:.30}, which is none of {', '.join(STAGES)}")
    _, module, name, _ = _STAGES[stage]
    found: type[Any] = getattr(import_module(f"ocannlc.formats.ir.{module}"), name)
    return found


def _ports(entry: Any) -> list[object]:
    sides = ([(port.name, port.dtype, port.shape) for port in ports] for ports in (entry.inputs, entry.outputs))
    return [entry.role, *sides]


def verify(unit: Unit[Any], *, with_source: bool = True) -> None:
    """A pass that only hands on its input's source need not verify that again."""
    settings.verify(unit.settings)
    if with_source and unit.stage == "object":
        import_module(type(unit.program.source).__module__).verify(unit.program.source)
    import_module(f"ocannlc.formats.ir.{_STAGES[unit.stage][3]}").verify(unit.program)
    if unit.stage == "scheduled" and unit.setting("numerics.reorder") is False:
        import_module("ocannlc.formats.ir.verifiers.legality").verify_order(unit.program)
    if unit.source:
        from ocannlc.formats.ir import shaped

        require(unit.stage in ("affine", "scheduled"), f"{unit.stage} IR has no source")
        if with_source:
            shaped.verify(shaped.Shaped(unit.program.weights, unit.source))
        agree = list(map(_ports, unit.source)) == list(map(_ports, without_blocks(unit.program.entries)))
        require(agree, "its entries and those of its source have different inputs or outputs, or roles")


def require_stage(unit: Unit[Any], command: str, *stages: str) -> None:
    """Refuse any other stage, and name the passes that are missing."""
    if unit.stage in stages:
        return
    at, wanted = STAGES.index(unit.stage), STAGES.index(stages[0])
    missing = " | ".join(f"ocannlc {_STAGES[stage][0]}" for stage in STAGES[at + 1 : wanted + 1])
    remedy = f"pipe it through `{missing}` first" if missing else f"`{_STAGES[unit.stage][0]}` has already run"
    raise InputError(f"{command} takes {' or '.join(stages)} IR, and was given {unit.stage} IR: {remedy}")
