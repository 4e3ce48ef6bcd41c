"""Helps the adapters of frameworks that own the training loop. It imports no framework."""

from __future__ import annotations

import contextlib
import filecmp
import functools
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from laststep.checkpoint import Checkpoint
from laststep.errors import UsageError
from laststep.job import Job
from laststep_common.protocol.messages import SOCKET_VARIABLE

MAX_FORWARDED_METRICS = 24
"""How many metric names are forwarded. A job takes more, which leaves room for `job.report`."""
BEST_FOLDER = "best"


def in_job() -> bool:
    """Returns whether this process runs in a TrainingJob, or under `laststep run`."""
    return SOCKET_VARIABLE in os.environ


def require_all_ranks(world_size: int, advice: str) -> None:
    """Raises `UsageError` if a Trainer's `world_size` differs from the job's number of ranks.

    `advice` tells the user how to fix that, at the end of the message. Outside a job, nothing is
    checked.
    """
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if in_job() and world_size != ranks:
        raise UsageError(
            f"the job has {ranks} ranks, but the Trainer works with {world_size}: {advice}"
        )


def package_of(definition: Any) -> str:
    """Returns the name of the top-level package that defines a class or a function."""
    return (getattr(definition, "__module__", None) or "").partition(".")[0]


def side_effects_of(hook: Any) -> str | None:
    """Returns the reason to make no frequent saves if each would call the script's `hook`."""
    if hook is None:
        return None
    name = getattr(hook, "__qualname__", type(hook).__name__)
    return f"a frequent save would call the script's {name}, which may have side effects"


class Patches(contextlib.ExitStack):
    """Monkey-patches attributes of individual objects, and undoes the patches when it is closed.

    Classes are never patched, so other instances are not affected.
    """

    def set(self, target: Any, name: str, value: Any) -> None:
        """Sets an attribute of `target` until this `Patches` is closed.

        Raises `UsageError` if `target` has no such attribute.
        """
        if not hasattr(target, name):
            raise UsageError(
                f"this release's {type(target).__name__} has no {name}, which laststep relies "
                "on: upgrade laststep, or install an earlier release of the framework"
            )
        attributes = vars(target)
        if name in attributes:
            self.callback(attributes.__setitem__, name, attributes[name])
        else:
            self.callback(attributes.pop, name)
        attributes[name] = value

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replaces the method `name` by `wrapper`, whose first argument is the original method."""
        self.set(target, name, functools.partial(wrapper, getattr(target, name, None)))

    def section(self, target: Any, name: str, job: Job, section: str) -> None:
        """Patches the method `name` of `target` so that it runs inside `job.section(section)`."""

        def inside(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with job.section(section):
                return method(*args, **kwargs)

        self.wrap(target, name, inside)


class MetricForwarder:
    """Passes the metrics that a framework logs on to `job.report`."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def report(self, job: Job, metrics: Mapping[str, Any]) -> None:
        """Passes `metrics` to `job.report`, and skips the values that it refuses.

        Only the first `MAX_FORWARDED_METRICS` distinct names are ever passed on.
        """
        for name, value in metrics.items():
            if name in self._names or len(self._names) < MAX_FORWARDED_METRICS:
                with contextlib.suppress(TypeError, ValueError):
                    job.report(**{name: value})
                    self._names.add(name)


class BestModel:
    """Keeps a copy of the framework's best model in each of the job's checkpoints.

    The framework names that model by its path. By the time of a resume, the file may have gone with
    the pod, or been rotated away by steps that were then lost.
    """

    def __init__(self) -> None:
        self._copies: dict[tuple[Path, int, int], Path] = {}
        """The newest copy in a checkpoint of each best-model file, by its path, size and mtime."""

    def save(self, files: Iterable[Path], checkpoint: Checkpoint) -> dict[str, str]:
        """Copies the best model's `files` into the checkpoint.

        It returns a dict from each file's path to its copy's path within the checkpoint. A file
        that has not changed since the last save is hard-linked to its earlier copy.
        """
        kept = {}
        for number, file in enumerate(files):
            name = f"{BEST_FOLDER}/{number}-{file.name}"
            copy, identity = checkpoint.directory / name, _identity(file)
            copy.parent.mkdir(exist_ok=True)
            try:
                # Never a link to the file itself, which the framework may rewrite in place.
                os.link(self._copies[identity], copy)
            except (KeyError, OSError):
                shutil.copyfile(file, copy)
            self._copies[identity] = copy
            kept[str(file)] = name
        return kept

    def restore(self, kept: Mapping[str, str], checkpoint: Checkpoint) -> None:
        """Copies the best model's files back from the checkpoint, where missing or changed.

        `kept` is what `save` returned for that checkpoint.
        """
        for path, name in kept.items():
            file, copy = Path(path), checkpoint.directory / name
            if not (file.is_file() and filecmp.cmp(file, copy, shallow=False)):
                file.parent.mkdir(parents=True, exist_ok=True)
                partial = file.with_name(f".{file.name}.{checkpoint.rank}.partial")
                shutil.copyfile(copy, partial)
                partial.replace(file)
            self._copies[_identity(file)] = copy


def _identity(file: Path) -> tuple[Path, int, int]:
    """Returns a file's path, size and modification time, which change when it is rewritten."""
    status = file.stat()
    return file, status.st_size, status.st_mtime_ns
