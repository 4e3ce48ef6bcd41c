"""Gives an example as it was before laststep, and what a run of it has printed at its end."""

import re

from tests.frameworks.examples import ROOT


def original(example, folder):
    """Writes the example's script without its lines that end in `# added`, and returns the path."""
    lines = (ROOT / "examples" / example / "train.py").read_text().splitlines(keepends=True)
    (path := folder / "original.py").write_text("".join(x for x in lines if "# added" not in x))
    return path


def outcome_in(output):
    """Returns the count of updates and the weights' digest, as `outcome` does for a `Run`."""
    [(updates, digest)] = re.findall(r"^updates: (\d+)\nweights sha256: (\w+)$", output, re.M)
    return int(updates), digest
