"""How a sidecar's tasks learn that the state which they share has changed."""

import ast
from pathlib import Path

import laststep_sidecar
from laststep_sidecar.observable import Observable


def test_any_attribute_announces_a_different_value_and_not_an_equal_one():
    class Counter(Observable):
        def __init__(self, on_change):
            super().__init__(on_change)
            self.seen = {}

        def see(self, key):
            self.seen = {**self.seen, key: True}

    changes = []
    counter = Counter(changes.append)
    for key in "aab":
        counter.see(key)

    assert changes == ["seen", "seen"]


def test_no_code_of_the_sidecar_assigns_an_attribute_of_another_object():
    assignments = [
        f"{path.name}: {ast.unparse(node)}"
        for path in Path(laststep_sidecar.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) != "self"
    ]

    assert assignments == []
