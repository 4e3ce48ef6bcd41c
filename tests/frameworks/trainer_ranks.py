"""Runs scenarios with the Trainer on several ranks, forked from one import of Transformers.

A scenario is a function of a `Jobs`. A module maps its scenarios to the numbers of ranks on which
each runs in turn, and calls `main` with that when it is run as a program.
"""

import multiprocessing
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers

from tests.frameworks.trainers import Jobs


def run(module, folder, variables=None):
    """Runs a module's scenarios, and returns a function from a name to each rank's result."""
    subprocess.run(
        [sys.executable, "-m", module, folder],
        check=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | (variables or {}),
        timeout=550,
    )
    return lambda name: [each.read_text() for each in sorted(folder.glob(f"{name}/result-*"))]


def run_rank(scenario, folder, rank, size):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {name: str(value) for name, value in place.items()}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store-{size}", timedelta(seconds=60)
    dist.init_process_group("gloo", store, timeout, size, rank)
    result = "passed"
    try:
        with mock.patch("laststep._resume_check.findings.note_difference") as differences:
            scenario(Jobs(folder / str(size), rank, size))
        assert not differences.call_args_list
        dist.barrier()
    except BaseException:
        result = traceback.format_exc()
    (folder / f"result-{size}-{rank}").write_text(result)


def main(scenarios):
    """The arguments are a folder for the results, and the scenarios to run if not all."""
    root, names = Path(sys.argv[1]), sys.argv[2:]
    transformers.Trainer, transformers.DataCollatorForLanguageModeling  # noqa: B018 - imports them
    context = multiprocessing.get_context("fork")
    for scenario, sizes in scenarios.items():
        if names and scenario.__name__ not in names:
            continue
        (folder := root / scenario.__name__).mkdir()
        for size in sizes:
            ranks = [
                context.Process(target=run_rank, args=(scenario, folder, rank, size))
                for rank in range(size)
            ]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
