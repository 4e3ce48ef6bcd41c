"""Defines the state machine of an attempt's life, and how each of its phases is stored.

No single field holds the phase, because two processes move it on and each record has one writer:

| Phase    | `Attempt.stage` | `Rounds.gate` | `token` key | The job's `status.phase`          |
|----------|-----------------|---------------|-------------|-----------------------------------|
| PENDING  | (no record)     |               | absent      | Pending, Suspended                |
| STARTING | running         | closed        | present     | Running                           |
| TRAINING | running         | open          | present     | Running                           |
| ABORTED  | running         | dismissed     | present     | Running                           |
| ENDING   | ending          | (as it was)   | present     | Running                           |
| ENDED    | ended           | (as it was)   | absent      | anything but Running              |

The operator writes `Attempt.stage` and the token, and the coordinator writes `Rounds.gate` (the
start barrier). Both get the values that they write from this module. `status.phase` becomes Running
one write after an attempt has started in the store, and leaves Running one write before it ends
there, so that the cause of the end is never lost.
"""

from dataclasses import replace
from enum import Enum, auto
from typing import Literal

from laststep_common.protocol.messages import Gate
from laststep_store.schema import state_machine
from laststep_store.schema.records import Attempt, Rounds
from laststep_store.schema.state_machine import Transition


class Phase(Enum):
    """The phases of an attempt. Each value is the phase's name in the manual's diagram."""

    PENDING = "Pending"
    """The job has no attempt yet, and waits for its workers' pods."""
    STARTING = "Starting"
    """The ranks start and wait at the start barrier, while the sidecars verify the checkpoint."""
    TRAINING = "Training"
    """The start barrier is open, and the ranks train."""
    ABORTED = "Aborted"
    """The start barrier will never open, so the ranks exit with nothing to save."""
    ENDING = "Ending"
    """Every live worker stops its ranks and reports back, so the operator can find what failed."""
    ENDED = "Ended"
    """The token is gone, so the attempt can commit no more checkpoints."""


class Event(Enum):
    """The events that move an attempt to another phase. `TRANSITIONS` describes each."""

    WORKERS_READY = auto()
    RANKS_JOINED = auto()
    INTERRUPTED_EARLY = auto()
    MUST_STOP = auto()
    END_RECORDED = auto()


# fmt: off
TRANSITIONS: tuple[Transition[Phase, Event], ...] = (
    Transition(Phase.PENDING, Event.WORKERS_READY, Phase.STARTING,
               "the workers are ready"),

    Transition(Phase.STARTING, Event.INTERRUPTED_EARLY, Phase.ABORTED,
               "interrupted before the first step"),
    Transition(Phase.STARTING, Event.RANKS_JOINED, Phase.TRAINING,
               "all ranks have joined, and the checkpoint is verified"),
    Transition(Phase.STARTING, Event.MUST_STOP, Phase.ENDING,
               "a failure, a hang or a lost worker"),
    Transition(Phase.STARTING, Event.END_RECORDED, Phase.ENDED,
               "all ranks exit, or no checkpoint can be resumed"),

    Transition(Phase.TRAINING, Event.MUST_STOP, Phase.ENDING,
               "a failure, a hang, a lost worker or --force"),
    Transition(Phase.TRAINING, Event.END_RECORDED, Phase.ENDED,
               "the final or interrupting save is committed"),

    Transition(Phase.ABORTED, Event.MUST_STOP, Phase.ENDING,
               "a lost worker or --force"),
    Transition(Phase.ABORTED, Event.END_RECORDED, Phase.ENDED,
               "all ranks have exited"),

    Transition(Phase.ENDING, Event.END_RECORDED, Phase.ENDED,
               "every worker has stopped or is lost"),

    Transition(Phase.ENDED, Event.WORKERS_READY, Phase.STARTING,
               "the workers are ready for the next attempt"),
)
# fmt: on

_Stage = Literal["running", "ending", "ended"]
_STAGES: dict[Phase, _Stage] = {Phase.ENDING: "ending", Phase.ENDED: "ended"}
_GATES: dict[Phase, Gate] = {Phase.TRAINING: "open", Phase.ABORTED: "dismissed"}
_PHASES_BY_STAGE = {stage: phase for phase, stage in _STAGES.items()}
_PHASES_BY_GATE = {gate: phase for phase, gate in _GATES.items()}


def phase_of(attempt: Attempt | None, rounds: Rounds | None) -> Phase:
    """Returns the phase that an attempt's record and its sync rounds' record show together."""
    if attempt is None:
        return Phase.PENDING
    gate = rounds.gate if rounds else "closed"
    return _PHASES_BY_STAGE.get(attempt.stage) or _PHASES_BY_GATE.get(gate, Phase.STARTING)


def stage_after(phase: Phase, event: Event) -> _Stage:
    """Returns the `Attempt.stage` to store when `event` happens to an attempt in `phase`.

    The stage (running, ending or ended) is the part of the phase that the operator records.
    """
    return _STAGES.get(state_machine.advance(TRANSITIONS, phase, {event}), "running")


def rounds_after(attempt: Attempt, rounds: Rounds, event: Event) -> Rounds:
    """Returns a copy of `rounds` in which the start barrier's state reflects `event`.

    For example, the barrier opens on `RANKS_JOINED`. The coordinator stores the result.
    """
    phase = state_machine.advance(TRANSITIONS, phase_of(attempt, rounds), {event})
    return replace(rounds, gate=_GATES.get(phase, rounds.gate))


def token_of(attempt: Attempt) -> bytes | None:
    """Returns what the `token` key must hold for this attempt, or None if it must be absent."""
    return None if phase_of(attempt, None) is Phase.ENDED else attempt.token.encode()
