"""Decides whether a rank makes a frequent save that is due, or skips it."""

from __future__ import annotations

from pathlib import Path

from laststep._adapters.base import Adapter
from laststep._runtime.peers import Peers
from laststep._runtime.rank_io import Skip
from laststep._runtime.session import RankSession
from laststep_common.formats import shared_memory
from laststep_common.protocol.messages import SaveResult

MAX_FAILURES = 3
"""After this many frequent saves in a row have failed, the rank makes no more."""
NO_ROOM = "the trainer container's memory limit leaves no room for frequent saves"


class FrequentGate:
    """Lets a frequent save go ahead only if it cannot harm training or another save."""

    def __init__(self, state: Adapter, session: RankSession) -> None:
        self._state, self._session = state, session
        self._failures: list[str] = []
        self._peers: Peers | None = None

    def check(self, memory: Path | None, *, is_busy: bool) -> Skip | None:
        """Returns why the save is skipped, or `None` to make it. All ranks call this together.

        `memory` is the tier's root. `is_busy` says that an earlier save is still under way.
        """
        session, skip = self._session, self._check_own(memory, is_busy)
        if self._state.saves_alone or session.world_size == 1:
            return skip
        # A rank that skipped would leave the others waiting in a collective.
        name = f"{session.token}/frequent"
        self._peers = self._peers or Peers.of_process_group(name)
        if self._peers is None:
            return Skip("the ranks have no key-value store in which to agree on a frequent save")
        anyone_skips = self._peers.is_any(skip is not None)
        return skip or (Skip() if anyone_skips else None)

    def _check_own(self, memory: Path | None, is_busy: bool) -> Skip | None:
        if len(self._failures) >= MAX_FAILURES:
            return Skip(self._failures[-1])
        if reason := self._state.why_no_frequent_saves():
            return Skip(reason)
        if is_busy or not self._session.connected:
            return Skip()
        # The next regular save raises this as an error, and the checkpoint before it must stay.
        if reason := self._state.why_unresumable():
            return Skip(reason)
        # One more save must fit, since a notice may come at any time.
        ranks = self._session.rank.orders.ranks_per_worker
        if memory is None or (need := shared_memory.need(memory, ranks, saves=2)) is None:
            return Skip()  # the size of some states is known only after their first save
        return None if shared_memory.has_room(memory, need) else Skip(NO_ROOM)

    def note_result(self, result: SaveResult) -> None:
        """Counts the failures of this rank's frequent saves."""
        if not result.superseded:
            self._failures = [*self._failures, result.error] if result.error else []
