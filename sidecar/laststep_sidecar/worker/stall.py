"""Gathers a worker's evidence of why its step is overdue. It does no I/O."""

from collections.abc import Mapping
from dataclasses import replace

from laststep_common.protocol.messages import LauncherStatus, RankStatus
from laststep_sidecar.observable import Observable, OnChange
from laststep_store.schema.records import StallReport

FROZEN_LAUNCHER_SECONDS = 20.0
"""How long a launcher may send no beat while the ranks stall, before it counts as frozen."""
# A longer gap between two readings means that the sidecar was paused too.
_MAX_GAP_SECONDS = 2.0


class _Silence:
    """Measures for how long the launcher's beat has stayed the same while this sidecar ran."""

    def __init__(self) -> None:
        self._beat: int | None = None
        self._counted_beat: int | None = None
        self._seconds = self._read_at = 0.0

    def hear(self, beat: int | None) -> None:
        """Records the launcher's latest beat."""
        self._beat = beat

    def read(self, is_expected: bool, now: float) -> float:
        """Returns the seconds since the beat last changed, or was not `is_expected` to."""
        elapsed, self._read_at = min(now - self._read_at, _MAX_GAP_SECONDS), now
        is_silent = is_expected and self._beat is not None and self._beat == self._counted_beat
        self._seconds = self._seconds + elapsed if is_silent else 0.0
        self._counted_beat = self._beat
        return self._seconds


class StallEvidence(Observable):
    """Holds what the launcher and the peers' connections show while the ranks make no progress."""

    def __init__(self, on_change: OnChange) -> None:
        super().__init__(on_change)
        self.pids: tuple[int, ...] = ()
        """The process ids of the ranks while they stall, which the launcher is to examine."""
        self.frozen_peers: tuple[str, ...] = ()
        """The UIDs of the members that accept a connection and never answer it."""
        self._silence = _Silence()

    def observe_stall(self, is_stalled: bool, ranks: Mapping[int, RankStatus]) -> None:
        """Records whether the step of the worker's running `ranks` is overdue."""
        self.pids = tuple(s.pid for s in ranks.values() if s.pid) if is_stalled else ()

    def take_beat(self, launcher: LauncherStatus) -> LauncherStatus:
        """Records the launcher's beat, and returns its status without, to spare the store."""
        self._silence.hear(launcher.beat)
        return launcher if launcher.beat is None else replace(launcher, beat=None)

    def peers_probed(self, frozen: tuple[str, ...]) -> None:
        """Records the UIDs of the members that are frozen."""
        self.frozen_peers = frozen

    def is_stuck(self, ranks: Mapping[int, RankStatus]) -> bool:
        """Returns whether the worker's `ranks` complete neither steps nor collectives."""
        return bool(self.pids) and all(
            status.activity != "done"
            and (status.position or not (status.begun and status.has_flight_recorder))
            for status in ranks.values()
        )

    def report(
        self, ranks: Mapping[int, RankStatus], launcher: LauncherStatus | None, now: float
    ) -> StallReport:
        """Returns the evidence for the worker's report. `launcher` is `None` unless connected."""
        silent_seconds = self._silence.read(bool(self.pids and launcher), now)
        if not (self.pids or self.frozen_peers):
            return _NO_STALL

        def ranks_of(pids: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(sorted(rank for rank, status in ranks.items() if status.pid in pids))

        return StallReport(
            tuple(replace(s.position, rank=r) for r, s in sorted(ranks.items()) if s.position),
            ranks_of(launcher.stopped_pids) if launcher else (),
            ranks_of(launcher.blocked_pids) if launcher else (),
            silent_seconds >= FROZEN_LAUNCHER_SECONDS,
            self.frozen_peers,
        )


_NO_STALL = StallReport()
