"""Spares a compilation the work that an earlier one has left in the cache: a schedule, or a whole ONNX file's code.

Every key holds the compiler's own digest and all that the result follows from. No entry holds a large weight.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ocannlc.formats.cache import CodeCache, compiler_digest
from ocannlc.formats.codec.binary import packed, unpacked
from ocannlc.formats.codec.records import decode
from ocannlc.formats.config.settings import Setting, Settings
from ocannlc.formats.errors import InputError
from ocannlc.formats.file_guard import PathLike, listing_sources
from ocannlc.formats.files import digest_of_part
from ocannlc.formats.ir.affine import Affine
from ocannlc.formats.ir.data import Inline, digest
from ocannlc.formats.ir.objects import Object
from ocannlc.formats.ir.origins import Group, by_place, by_tensor
from ocannlc.formats.ir.program import Weight
from ocannlc.formats.ir.scheduled import Scheduled
from ocannlc.formats.ir.unit import Unit
from ocannlc.formats.targets.host import host_cpu

_MOST_INLINE_BYTES = 16 << 20
_Sources = tuple[tuple[str, str], ...]
_PROGRAM: type[Any] = tuple[tuple[Weight, ...], Object, tuple[str, ...], tuple[Setting, ...], tuple[Group, ...]]


def _key(*parts: object) -> str:
    return digest(compiler_digest().encode() + packed(parts))


def schedule(program: Affine, problem: str, settings: Settings, search: Callable[[], Scheduled]) -> Scheduled:
    """`problem` spells the cost model and the kind of search. No schedule depends on the values of weights."""
    cache = CodeCache(settings.cache)
    key = _key("schedule", problem, [replace(weight, data=None) for weight in program.weights], program.entries)
    if found := cache.get(key):
        return replace(decode(Scheduled, unpacked(found)), weights=program.weights)
    scheduled = search()
    cache.put(key, packed(replace(scheduled, weights=())))
    cache.trim()
    return scheduled


def _digests(paths: Iterable[str]) -> _Sources | None:
    """None if a file cannot be read, which is for the front end to report."""
    try:
        return tuple((path, digest_of_part(path)) for path in paths)
    except InputError:
        return None


def compiled_file(
    path: PathLike, options: str, settings: Settings, build: Callable[[], tuple[Unit[Object], tuple[Weight, ...]]]
) -> Unit[Object]:
    """`build` gives the object, and its weights as they name their files. `options` spells what else it needs."""
    from ocannlc.formats.tensors.packing import packed_weights

    cache, model = CodeCache(settings.cache), _digests([str(path)])
    key = _key("file", model, options, host_cpu(), tuple(settings.chosen.values()))
    if found := cache.get(key):
        sources, plain = unpacked(found)
        if (sources := decode(_Sources, sources)) == _digests(source for source, _ in sources):
            weights, program, passes, recorded, origins = decode(_PROGRAM, plain)
            block = packed_weights(weights, program.placements, program.weight_bytes)
            return Unit(program, passes, recorded, origins=by_tensor(origins), weights=block)
    with listing_sources() as read:
        unit, weights = build()
    inline_bytes = sum(len(weight.data.cells) for weight in weights if isinstance(weight.data, Inline))
    others = _digests(source for source in read if source != str(path))
    if others is not None and inline_bytes <= _MOST_INLINE_BYTES and model == _digests([str(path)]):
        entry = weights, unit.program, unit.passes, unit.settings, by_place(unit.origins)
        cache.put(key, packed((others, entry)))
    return unit
