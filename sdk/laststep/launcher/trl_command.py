"""Patches the `trl` command, which starts its ranks through torchrun or as one plain subprocess."""

from __future__ import annotations

import functools
import importlib
import json
import os
import subprocess
from typing import Any

from laststep.launcher import rank_monitor
from laststep.launcher.environment import LAUNCH_VARIABLE


def adapt(cli: Any) -> None:
    """Keeps the command from taking itself for a rank, and gives it its subprocess's exit code.

    `cli` is the module `trl.cli`.
    """
    if LAUNCH_VARIABLE not in os.environ:
        return
    launch = json.loads(os.environ[LAUNCH_VARIABLE])
    parser = importlib.import_module("trl").TrlParser
    parse, main = parser.parse_args_and_config, cli.main

    @functools.wraps(parse)
    def parse_alone(*args: Any, **kwargs: Any) -> Any:
        # This builds TrainingArguments, which would wait in init_process_group for the other ranks.
        world_size = os.environ.pop("WORLD_SIZE", None)
        try:
            return parse(*args, **kwargs)
        finally:
            if world_size is not None:
                os.environ["WORLD_SIZE"] = world_size
            if launch["ranks_per_worker"] == 1 < launch["workers"]:
                os.environ["LOCAL_RANK"] = "0"  # without it, a subprocess on a GPU trains alone

    @functools.wraps(main)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return main(*args, **kwargs)
        except subprocess.CalledProcessError as failure:
            rank_monitor.exit_like_a_rank(failure.returncode)

    parser.parse_args_and_config, cli.main = parse_alone, run
