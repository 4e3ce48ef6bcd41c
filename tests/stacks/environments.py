"""Finds the training stacks, which `make test-all` installs from the lists in `requirements/`.

Each list names what its stack needs beyond `.venv`, or at another version than `.venv` has.
"""

import os
from pathlib import Path

STACKS = Path(__file__).parents[2] / ".tools/stacks"


def stack_variables(*names):
    """Returns the variables under which a process finds these stacks before those of `.venv`."""
    folders = [STACKS / name for name in names]
    for folder in folders:
        assert folder.is_dir(), f"run `make .tools/stacks/{folder.name}` first"
    return {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "PATH": os.pathsep.join([*(str(folder / "bin") for folder in folders), os.environ["PATH"]]),
    }
