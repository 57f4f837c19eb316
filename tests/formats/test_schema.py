"""The codec's schema stands between the records and the files."""

import ast
import typing

import pytest

from ocannlc.formats.codec import schema
from ocannlc.formats.codec.records import decode, encode
from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.refs import field_names
from ocannlc.formats.ir.text.syntax import Records
from ocannlc.formats.ir.unit import STAGES, program_class


def test_it_lists_every_field_of_every_record():
    found, hints = set(), [program_class(stage) for stage in STAGES]
    for hint in hints:
        if field_names(hint) is None:
            hints += typing.get_args(hint)
        elif hint not in found:
            found.add(hint)
            hints += typing.get_type_hints(hint).values()
    assert len(found) > 50
    assert all(sorted(schema.stored_form(cls).fields.values()) == sorted(field_names(cls)) for cls in found)


def test_a_record_is_renamed_and_reordered_with_no_change_to_files(monkeypatch):
    @frozen
    class Rectangle:
        height: int
        width: int = 1

    with pytest.raises(TypeError, match="no line for Rectangle"):
        encode(Rectangle(2, 3))
    monkeypatch.setattr(schema, "RECORDS", ["test_schema.Box=Rectangle: across=width down=height"])
    assert encode(Rectangle(2, 3)) == ["Box", 3, 2]
    assert decode(Rectangle, ["Box", 3, 2]) == Rectangle(2, 3)
    records = Records(Rectangle)
    assert records.show(Rectangle(2, 3), keywords=True) == "box(across=3, down=2)"
    assert records.read(Rectangle, ast.parse("box(3, down=2)", mode="eval").body) == Rectangle(2, 3)
