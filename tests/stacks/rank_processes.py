"""Runs a script as several ranks with no launcher, and so without laststep's."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile

from tests.frameworks.examples import PATIENCE_SECONDS, ROOT
from tests.support.ports import free_ports


def run_ranks(arguments, count, variables):
    """Runs `python ARGUMENTS` as `count` ranks, which must succeed, and returns their output."""
    [port] = free_ports(1)
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    with tempfile.TemporaryFile("a+") as log, contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(count):
            own = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | variables | world | own,
                stdout=log,
                stderr=log,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        codes = [each.wait(PATIENCE_SECONDS) for each in ranks]
        log.seek(0)
        output = log.read()
    assert not any(codes), output
    return output


def run_cases(script, folder, count, variables, *cases):
    """Runs a script that writes `outcomes.json`, and returns a function for a case's result."""
    run_ranks([*script, folder, *cases], count, variables)
    outcomes = json.loads((folder / "outcomes.json").read_text())

    def result_of(case):
        assert "error" not in outcomes[case], outcomes[case]["error"]
        return outcomes[case]["result"]

    return result_of
