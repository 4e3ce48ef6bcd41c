"""Tests that the public surface and the stored formats only ever grow."""

import pytest

from tests.compatibility import surface


def test_every_promise_is_kept():
    promised = surface.pinned()
    kinds = {"library", "command", "resource", "chart", "metric", "label", "format"}
    assert {fact.split()[0] for fact in promised} == kinds
    assert sorted(promised - surface.current()) == []


@pytest.mark.parametrize(
    ("parameters", "compatible"),
    [
        ("state, step=0, more=None", True),
        ("state, step=0, *, more=None", True),
        ("state", False),
        ("state, step=1", False),
        ("model, step=0", False),
        ("state, *, step=0", False),
        ("state, more=None, step=0", False),
        ("state, step=0, *, more", False),
    ],
)
def test_a_signature_may_only_grow(tmp_path, parameters, compatible):
    def facts(parameters):
        (tmp_path / "sample.py").write_text(f"__all__ = ['join']\ndef join({parameters}): ...")
        return set(surface.library(tmp_path, ["sample"]))

    assert (facts("state, step=0") <= facts(parameters)) == compatible


MODE = {"type": "string", "enum": ["min", "max"], "default": "min"}


@pytest.mark.parametrize(
    ("fields", "required", "compatible"),
    [
        ({"mode": MODE, "more": {"type": "string"}}, [], True),
        ({"mode": MODE | {"enum": ["min", "max", "last"]}}, [], True),
        ({"mode": MODE, "more": {"type": "string"}}, ["more"], False),
        ({"mode": MODE | {"enum": ["min"]}}, [], False),
        ({"mode": MODE | {"default": "max"}}, [], False),
        ({"mode": MODE | {"type": "integer"}}, [], False),
        ({"kind": MODE}, [], False),
        ({"mode": MODE | {"maxLength": 2}}, [], False),
        ({"mode": MODE | {"x-kubernetes-validations": [{"rule": "false"}]}}, [], False),
    ],
)
def test_a_schema_may_only_grow(fields, required, compatible):
    def facts(fields, required):
        schema = {"type": "object", "properties": fields, "required": required}
        return {*surface.described("best", schema), *surface.restrictions("best", schema)}

    assert (facts({"mode": MODE}, []) <= facts(fields, required)) == compatible
