"""The binary form of an IR file: one msgpack map, and after an object's, its aligned weights."""

from dataclasses import replace
from itertools import chain
from typing import Any, BinaryIO

import msgpack
import xxhash

from ocannlc.formats.codec.migration import migrate_binary
from ocannlc.formats.codec.records import decode, encode, encode_one
from ocannlc.formats.codec.schema import FORMAT_VERSION
from ocannlc.formats.config.settings import Setting
from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir.data import digest
from ocannlc.formats.ir.origins import Group, by_place, by_tensor
from ocannlc.formats.ir.unit import Unit, checked_version, program_class
from ocannlc.formats.ir.verifiers.verifying import require, verify_symbols

WEIGHTS_ALIGNMENT = 4096
_CHECKED = ("format_version", "stage", "passes", "settings", "program", "source", "weights_bytes", "weights_checksum")
_BLOCK, _READ_BYTES = 1 << 16, 1 << 19
_UNPACK_ERRORS = (ValueError, TypeError, msgpack.UnpackException)
_DAMAGED = "it is damaged"


def looks_binary(start: bytes) -> bool:
    return 0x80 <= start[0] <= 0x8F


def _checksum(envelope: dict[str, Any]) -> str:
    keys = (*_CHECKED, *(key for key in ("origins", "zero_bytes") if key in envelope))
    return digest(msgpack.packb([envelope.get(key) for key in keys]))


def packed(records: object) -> bytes:
    return bytes(msgpack.packb(records, default=encode_one, unicode_errors="surrogateescape"))


def unpacked(records: Any) -> Any:
    try:
        return msgpack.unpackb(records, unicode_errors="surrogateescape")
    except _UNPACK_ERRORS:
        raise FormatError(f"{_DAMAGED}: its program is not msgpack") from None


def stored_part(weights: memoryview) -> memoryview:
    """The weights without the blocks of zeros at their end, which is where an empty cache lies."""
    end, zeros = len(weights), bytes(_BLOCK)
    while end > _BLOCK and weights[end - _BLOCK : end].tobytes() == zeros:
        end -= _BLOCK
    return weights[:end]


def header(unit: Unit[Any]) -> bytes:
    stored = stored_part(unit.weights)
    envelope = {
        "format": "ocannlc",
        "format_version": FORMAT_VERSION,
        "stage": unit.stage,
        "passes": encode(unit.passes),
        "settings": encode(unit.settings),
        "program": packed(unit.program),
        "source": packed(unit.source),
        "weights_bytes": len(unit.weights),
        "weights_checksum": digest(stored),
    }
    if len(stored) < len(unit.weights):
        envelope["zero_bytes"] = len(unit.weights) - len(stored)
    if unit.origins:
        envelope["origins"] = packed(by_place(unit.origins))
    return bytes(msgpack.packb({**envelope, "checksum": _checksum(envelope)}))


def write(unit: Unit[Any], file: BinaryIO) -> None:
    file.write(start := header(unit))
    if unit.weights:
        file.write(bytes(-len(start) % WEIGHTS_ALIGNMENT))
        file.write(stored_part(unit.weights))


def _read_envelope(start: bytes, file: BinaryIO) -> tuple[dict[str, Any], bytes, int]:
    """The map, the bytes that were read past it, and its length."""
    unpacker = msgpack.Unpacker(max_buffer_size=0, max_array_len=1 << 16, max_map_len=1 << 8)
    for chunk in chain([start], iter(lambda: file.read(1 << 20), b"")):
        try:
            unpacker.feed(chunk)
            envelope = next(unpacker, None)
        except _UNPACK_ERRORS:
            envelope = {}
        if envelope is not None:
            require(envelope.get("format") == "ocannlc", f"{_DAMAGED}, or not an ocannlc file")
            length = unpacker.tell()
            return envelope, unpacker.read_bytes(len(chunk)), length
    raise FormatError(f"{_DAMAGED}: it ends too early")


def _read_weights(size: int, early: bytes, file: BinaryIO, weights: memoryview | None) -> str:
    """Gives the digest of so many bytes, of which `early` were read already. They go to `weights`, if given."""
    hashed, filled, passing = xxhash.xxh3_128(early), len(early), memoryview(bytearray(_READ_BYTES))
    if weights is not None:
        weights[:filled] = early
    while filled < size:
        block = (passing if weights is None else weights[filled:])[: min(size - filled, _READ_BYTES)]
        count = file.readinto(block)  # type: ignore[attr-defined]
        require(count, f"{_DAMAGED}: it ends {size - filled} bytes too early")
        hashed.update(block[:count])
        filled += count
    return hashed.hexdigest()


def read(start: bytes, file: BinaryIO, *, with_weights: bool = True) -> Unit[Any]:
    """Read a file whose first bytes are `start`. An object's weights are checked, even if they are not wanted."""
    envelope, pending, length = _read_envelope(start, file)
    version = checked_version(envelope.get("format_version"))
    require(envelope.get("checksum") == _checksum(envelope), f"{_DAMAGED}: its checksum does not match")
    program, source = unpacked(envelope.get("program")), unpacked(envelope.get("source"))
    if version < FORMAT_VERSION:
        migrate_binary(program, source)
    origins = unpacked(envelope["origins"]) if "origins" in envelope else []
    unit = Unit(
        decode(program_class(envelope.get("stage")), program),
        decode(tuple[str, ...], envelope.get("passes")),
        decode(tuple[Setting, ...], envelope.get("settings")),
        decode(program_class("shaped"), ["Shaped", [], source]).entries if source else (),
        by_tensor(decode(tuple[Group, ...], origins)),
    )
    if b"Symbol" in envelope["program"]:
        for entry in getattr(unit.program, "entries", ()):
            verify_symbols(entry)
    size = getattr(unit.program, "weight_bytes", 0)
    require(0 <= size == envelope.get("weights_bytes"), f"{_DAMAGED}: the size of its weights is wrong")
    if size:
        from ocannlc.formats.tensors.memory import allocate

        zeros = envelope.get("zero_bytes", 0)
        require(isinstance(zeros, int) and 0 <= zeros < size, f"{_DAMAGED}: the size of its weights is wrong")
        padding = -length % WEIGHTS_ALIGNMENT
        pending += file.read(max(padding - len(pending), 0))
        require(not any(pending[:padding]), f"{_DAMAGED}: the padding before its weights is not zero")
        early, pending = pending[padding : padding + size - zeros], pending[padding + size - zeros :]
        unit = replace(unit, weights=allocate(size, "the object")) if with_weights else unit
        found = _read_weights(size - zeros, early, file, unit.weights if with_weights else None)
        require(found == envelope.get("weights_checksum"), f"{_DAMAGED}: its weights' checksum is wrong")
    require(not pending and not file.read(1), f"{_DAMAGED}: there are bytes after its end")
    return unit
