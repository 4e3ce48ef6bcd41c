import re
from pathlib import Path

import pytest

from tests import tiers

TESTS = Path(__file__).parent


@pytest.mark.parametrize(
    "entry", sorted({*tiers.SLOW, *tiers.NOT_SLOW, *tiers.GROUPS, *tiers.LONGEST_FIRST})
)
def test_each_entry_names_tests_that_exist(entry):
    name, _, function = entry.partition("::")
    path = TESTS / name
    files = path.rglob("*.py") if path.is_dir() else [path]
    definition = rf"^(async )?def {function or 'test_[^(]+'}\("

    assert any(re.search(definition, file.read_text(), re.MULTILINE) for file in files)


@pytest.mark.parametrize(
    ("test", "slow", "group"),
    [
        ("e2e/test_new.py::test_a", True, "e2e"),
        ("e2e/test_basics.py::test_a", False, "e2e"),
        ("e2e/test_failures.py::test_exit_codes_are_free_ordinary_or_fatal", False, "e2e"),
        ("e2e/test_failures.py::test_exit_codes_are_free_ordinary_or_fatal_too", True, "e2e"),
        ("e2e_tools/test_new.py::test_a", False, "e2e_tools/test_new.py"),
        ("operator/controller/test_process.py::test_a", True, "operator"),
    ],
)
def test_an_entry_covers_only_what_it_names(test, slow, group):
    assert (tiers.is_slow(test), tiers.group_of(test)) == (slow, group)
