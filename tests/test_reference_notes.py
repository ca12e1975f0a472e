"""The reference has a note for every JSON key and type, and a line for every public function and method."""

import re
import runpy

import pytest
from msgspec import Struct

from support.common import ROOT

REFERENCE = ROOT / "docs" / "reference"


class Base(Struct):
    beside: int  # a note beside it
    # a long note
    # above it
    above: int


class Derived(Base):
    bare: int


@pytest.fixture(scope="module")
def generator():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(REFERENCE)
        return runpy.run_path(str(REFERENCE / "generate.py"))


def lacking(blocks, heading):
    """The sections with no description, and the rows whose last cell has fewer than three words."""
    text = "\n\n".join(filter(None, blocks))
    sections = re.findall(rf"^{heading} (\w+)\n(.*?)(?=^#+ |\Z)", text, re.MULTILINE | re.DOTALL)
    assert len(sections) > 40
    for name, body in sections:
        if name == "Constants":
            continue
        paragraphs = [each for each in body.strip().split("\n\n") if not each.startswith(("|", f"`{name}("))]
        if not paragraphs or paragraphs[0].startswith(f"{name}("):  # which a dataclass makes up
            yield name
        for key, note in re.findall(r"^\| `(\w+).*\|(.*)\|$", body, re.MULTILINE):
            if len(note.split()) < 3:
                yield f"{name}.{key}"


def test_every_json_key_and_type_has_a_note(generator):
    assert list(lacking(generator["json_keys"](), "##")) == [], "put a comment beside or above the field"


def test_every_public_function_class_method_and_property_has_a_line(generator):
    assert list(lacking(generator["python"](), "###")) == [], "give it a docstring"


def test_a_note_stands_beside_or_above_its_field_and_is_inherited(generator):
    notes = [generator["note"](Derived, key) for key in Derived.__struct_fields__]
    assert notes == ["a note beside it", "a long note above it", ""]
