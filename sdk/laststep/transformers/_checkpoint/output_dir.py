"""Finds and clears away the Trainer's own `checkpoint-N` folders in its `output_dir`."""

from __future__ import annotations

import itertools
import json
import logging
import re
import shutil
from pathlib import Path
from typing import Any

from laststep.errors import UsageError
from laststep_common.formats.files import TRANSFORMERS_FILE

log = logging.getLogger("laststep")


def supersede(folder: Path) -> None:
    """Sets aside a `checkpoint-N` folder whose step is later than the one being resumed.

    The folder is renamed so that the Trainer ignores it, or is deleted if it is half written.
    """
    # A whole one may be of lost steps, but may also be another run's, or from before a rollback.
    if recorded_step(folder) is None:
        shutil.rmtree(folder)
        return
    # Rotation and resuming look at `checkpoint-*`, and push_to_hub leaves out `_*`.
    names = (folder.with_name(f"_superseded-{folder.name}.{n}") for n in itertools.count(1))
    renamed = folder.rename(next(name for name in names if not name.exists()))
    log.warning("%s is later than the step resumed, and is now %s", folder, renamed.name)


def check_start(requested: Any, steps: list[int | None]) -> None:
    """Raises `UsageError` if `resume_from_checkpoint` leads the ranks to different steps.

    It also raises if that argument, `requested`, names a folder and no complete one was found.
    `steps` has, for each rank, the step of the complete folder that it found, or `None`.
    """
    if len(set(steps)) > 1:
        distinct = dict.fromkeys(steps)
        found = ", ".join(f"{step or 'none'} on rank {steps.index(step)}" for step in distinct)
        raise UsageError(
            f"resume_from_checkpoint finds different steps ({found}): name a folder on storage "
            "that all workers share, or leave it out"
        )
    if requested and requested is not True and steps[0] is None:
        raise UsageError(
            f"resume_from_checkpoint names {requested}, which is missing or only half written "
            f"(it has no whole {TRANSFORMERS_FILE}), and no earlier folder can take its place: "
            "name a complete checkpoint folder, or leave the argument out"
        )


def newest_first(output: Path) -> list[tuple[int, Path]]:
    """Returns the step and the path of each `checkpoint-N` folder, the highest step first."""
    matches = ((re.fullmatch(r"checkpoint-(\d+)", p.name), p) for p in output.glob("checkpoint-*"))
    return sorted(((int(m[1]), path) for m, path in matches if m and path.is_dir()), reverse=True)


def recorded_step(folder: Path) -> int | None:
    """Returns the step in a folder's `trainer_state.json`, or `None` if it is half written."""
    # The Trainer writes that file last.
    try:
        return int(json.loads((folder / TRANSFORMERS_FILE).read_bytes())["global_step"])
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def find_start_folder(requested: Any, output: Path) -> str | None:
    """Returns the Trainer checkpoint that `resume_from_checkpoint` selects, or `None`.

    `requested` is that argument, and `output` is the Trainer's `output_dir`. `True` selects the
    newest complete folder there. If a named folder there is half written, the newest complete one
    before it is selected.
    """
    if not requested:
        return None
    folders = [folder for _, folder in newest_first(output)]
    if requested is not True:
        resolved = [folder.resolve() for folder in folders]
        if Path(requested).resolve() not in resolved:
            return str(requested)
        folders = folders[resolved.index(Path(requested).resolve()) :]
    for folder in folders:
        if recorded_step(folder) is not None:
            return str(folder)
        log.warning("%s is only half written", folder)
    return None


def best_files(state: Any) -> list[Path]:
    """Returns the model's files in the Trainer's `best_model_checkpoint` folder.

    The files that only a resume needs, such as the optimizer's, are left out.
    """
    best = state.best_model_checkpoint
    files = sorted(Path(best).rglob("*")) if best else []
    resume_only = ("optimizer", "rng_state", "scheduler", "scaler", TRANSFORMERS_FILE)
    kept = (each for each in files if not str(each.relative_to(best)).startswith(resume_only))
    return [file for file in kept if file.is_file()]
