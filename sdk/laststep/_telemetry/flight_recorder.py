"""Reads and dumps PyTorch's flight recorder, its ring buffer of a rank's recent collectives.

PyTorch keeps one recorder for NCCL and one for gloo, and fills them by default. Nothing here runs
while the rank's steps advance, or imports PyTorch.
"""

from __future__ import annotations

import itertools
import logging
import math
import pickle
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from laststep._runtime.peers import torch_distributed
from laststep._telemetry import graph_capture
from laststep_common.protocol.messages import MAX_NAME_LENGTH, MAX_PROCESS_GROUPS, Position

log = logging.getLogger("laststep")

WATCH_AFTER_SECONDS = 2.0
"""How long a step or another activity lasts before the rank's collectives are watched."""
QUIET_SECONDS = 3.0
"""How long no collective must begin or finish, before the rank reports its position."""
POLL_SECONDS = 1.0

_DUMPERS = {"nccl": "_dump_nccl_trace", "gloo": "_dump_fr_trace"}
_OF_EQUAL_SIZE = ("all_reduce", "broadcast")

Dumper = Callable[[bool, bool, bool], bytes]
"""A function that pickles a recorder: with collectives, with their stacks, and only active ones."""


def _dumpers() -> dict[str, Dumper]:
    """Returns the functions that dump this process's recorders, by backend."""
    c10d = getattr(sys.modules.get("torch._C"), "_distributed_c10d", None)
    return {name: getattr(c10d, each) for name, each in _DUMPERS.items() if hasattr(c10d, each)}


class FlightRecorder:
    """Finds a rank's `Position` when it makes no progress, and dumps its recorders on request.

    Both happen on threads of their own, since PyTorch may have to ask a GPU that hangs. Create it
    on the training thread.
    """

    def __init__(self, rank: int) -> None:
        self.exists = bool(_dumpers())
        """Whether the script uses a PyTorch that has a flight recorder."""
        self.dumped = False
        self._rank = rank
        self._training_thread = threading.get_ident()
        self._beat: int | None = None
        self._beat_since = 0.0
        self._watched_beat: int | None = None
        self._found: tuple[int | None, Position | None] = None, None
        """The last position that was found, after the heartbeat for which it holds."""
        self._is_dumping = False

    def position(self, beat: int | None) -> Position | None:
        """Returns the rank's position, or `None` while it makes progress. Call it now and then.

        `beat` is the rank's heartbeat counter, or `None` outside the training loop.
        """
        now = time.monotonic()
        if beat != self._beat:
            self._beat, self._beat_since = beat, now
        is_slow = beat is not None and now - self._beat_since >= WATCH_AFTER_SECONDS
        if is_slow and self.exists and self._watched_beat != beat:
            self._watched_beat = beat
            self._in_background(lambda: self._watch(beat))
        found_at, position = self._found
        return position if found_at == beat else None

    def dump(self, directory: str, on_done: Callable[[], None]) -> None:
        """Begins to write the recorders into `directory`, in the form that `torchfrtrace` reads."""
        if self.exists and not self._is_dumping:
            self._is_dumping = True
            self._in_background(lambda: self._write(Path(directory), on_done))

    def _in_background(self, function: Callable[[], None]) -> None:
        def run() -> None:
            try:
                with graph_capture.relaxed():  # the recorder queries CUDA events
                    function()
            except Exception as error:  # PyTorch promises little of this
                self.exists = False
                log.warning("PyTorch's flight recorder cannot be used: %s", error)

        threading.Thread(target=run, name="laststep-recorder", daemon=True).start()

    def _watch(self, beat: int | None) -> None:
        """Keeps the position up to date, for as long as the rank's heartbeat stays at `beat`."""
        last, since, position = None, 0.0, None
        while self._beat == beat:
            counters, now = _counters(), time.monotonic()
            if counters != last:
                last, since, position = counters, now, None
            elif position is None and now - since >= QUIET_SECONDS:
                position = self._read_position(counters)
            if self._beat == beat:
                self._found = beat, position
            time.sleep(POLL_SECONDS)

    def _read_position(self, counters: Mapping[str, Any]) -> Position:
        busy = [name for name, groups in counters.items() if any(map(_is_busy, groups.values()))]
        if not busy:  # A long step costs no more than the counters.
            return Position()
        # Reading NCCL's entries queries the CUDA events of unfinished collectives. That could spoil
        # the capture of a CUDA graph, so it is done only while NCCL's watchdog queries them too.
        entries = [
            entry
            for backend, dump in _dumpers().items()
            if backend != "nccl" or backend in busy
            for entry in pickle.loads(dump(True, False, False)).get("entries", ())
        ]
        frame = sys._current_frames().get(self._training_thread)
        is_in_c10d = frame and frame.f_code.co_filename.endswith("distributed_c10d.py")
        return position_in(entries, _group_keys(), self._training_thread if is_in_c10d else None)

    def _write(self, directory: Path, on_done: Callable[[], None]) -> None:
        has_written = False
        for backend, dump in _dumpers().items():
            if pickle.loads(data := dump(True, True, False)).get("entries"):
                directory.mkdir(exist_ok=True)
                draft = directory / f".{backend}_rank_{self._rank}"
                draft.write_bytes(data)
                draft.rename(directory / draft.name.removeprefix("."))
                has_written = True
        self.dumped = has_written
        on_done()


def _counters() -> dict[str, Any]:
    """Returns how many collectives each process group has begun and finished, by backend."""
    return {
        backend: pickle.loads(dump(False, False, False)).get("pg_status", {})
        for backend, dump in _dumpers().items()
    }


def _is_busy(counters: Mapping[str, int]) -> bool:
    return counters["last_enqueued_collective"] != counters["last_completed_collective"]


def _group_keys() -> dict[str, str]:
    """Returns a key that is unique in the job for each of this rank's process groups, by name."""
    if not (distributed := torch_distributed()):
        return {}
    world = distributed.distributed_c10d._world
    # Groups that were split from one parent may share their name.
    return {
        name: f"{min(ranks)}/{name}"[:MAX_NAME_LENGTH]
        for group, name in list(world.pg_names.items())
        if (ranks := world.pg_group_ranks.get(group))
    }


def position_in(
    entries: Sequence[Mapping[str, Any]], groups: Mapping[str, str], calling_thread: int | None
) -> Position:
    """Returns the position that a flight recorder's entries show.

    `groups` maps the names of the rank's process groups to their keys. `calling_thread` is the id
    of the training thread, if that is inside a function of `torch.distributed` now.
    """
    unfinished = [each for each in entries if not each["retired"] and each["state"] != "completed"]
    if not unfinished:
        return Position()
    # Only plain collectives have the same name and number on all ranks.
    plain = [
        each
        for each in entries
        if not (each.get("is_p2p") or "coalesced" in each["profiling_name"])
        and each["process_group"][0] in groups
    ]
    pending = [each for each in plain if not each["retired"] and each["state"] != "completed"]
    if not pending:
        return Position(unfinished[0]["profiling_name"][:MAX_NAME_LENGTH])
    oldest, entered = pending[0], dict.fromkeys(groups.values(), 0)
    for entry in entries:
        if (key := groups.get(entry["process_group"][0])) is not None:
            entered[key] = max(entered[key], entry["collective_seq_id"])
    name = oldest["profiling_name"]
    if name.endswith(_OF_EQUAL_SIZE):
        name += f" of size {sum(map(math.prod, oldest['input_sizes']))}"
    return Position(
        collective=name[:MAX_NAME_LENGTH],
        group=groups[oldest["process_group"][0]],
        number=oldest["collective_seq_id"],
        # With several unfinished collectives, it is not known which one the thread waits for.
        blocks=len(unfinished) == 1 and oldest.get("thread_id") == str(calling_thread),
        entered=dict(itertools.islice(entered.items(), MAX_PROCESS_GROUPS)),
    )
