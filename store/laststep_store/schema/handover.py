"""Defines the handover's state machine, which decides when a preemption notice interrupts training.

After a notice a job saves at once, trains on while a replacement pod starts, and then switches: it
saves again and restarts with the replacement. Two processes run this one table:

- The operator sees pods and nodes. On every reconcile it reads the state from the notice's
  `Request`, advances it, and writes it back (`laststep_operator.plan.preemption.handover`).
- The coordinator reads the same request and advances it by the events that it can see alone: the
  clock, and SIGTERMs (`laststep_sidecar.coordinator.rounds`). So a job switches in time even
  while the operator is down.

The events are level-triggered: each is a fact that holds now, and several may hold together.
"""

from collections.abc import Container
from dataclasses import replace
from enum import Enum, auto

from laststep_store.schema import state_machine
from laststep_store.schema.records import Request
from laststep_store.schema.state_machine import Transition


class State(Enum):
    """The states of a handover. Each value is the state's name in the manual's diagram."""

    IDLE = "No notice"
    """No member of the attempt has a preemption notice."""
    WAITING = "Waiting for a replacement"
    """The job saves once and trains on, while a replacement pod starts."""
    SWITCHING = "Switching"
    """The ranks are asked to save and exit. The request can still be taken back."""
    STOPPING = "Stopping"
    """The attempt is about to end, and the request stays as the record of why.

    This state is stored as `SWITCHING`, and is found anew on every reconcile. So if the save fails
    and the coordinator withdraws its decision, the handover is `SWITCHING` again.
    """

    @property
    def interrupts(self) -> bool:
        """Whether the ranks must exit after their next save."""
        return self in (State.SWITCHING, State.STOPPING)


class Event(Enum):
    """The facts that move a handover on. `TRANSITIONS` describes each."""

    NOTICE = auto()
    NOTICE_WITHDRAWN = auto()
    HANDOVER_IMPOSSIBLE = auto()
    TIME_UP = auto()
    REPLACEMENT_READY = auto()
    REPLACEMENT_BLOCKED = auto()
    SIGTERM_UNANSWERED = auto()
    NO_REASON_TO_SWITCH = auto()
    ATTEMPT_ENDING = auto()


# fmt: off
TRANSITIONS: tuple[Transition[State, Event], ...] = (
    Transition(State.IDLE, Event.NOTICE, State.WAITING,
               "a notice or a SIGTERM arrives"),

    Transition(State.WAITING, Event.ATTEMPT_ENDING, State.STOPPING,
               "the attempt is ending anyway"),
    Transition(State.WAITING, Event.NOTICE_WITHDRAWN, State.IDLE,
               "the notice is withdrawn"),
    Transition(State.WAITING, Event.HANDOVER_IMPOSSIBLE, State.SWITCHING,
               "handover is off or impossible"),
    Transition(State.WAITING, Event.TIME_UP, State.SWITCHING,
               "the deadline is near, or handoverTimeout passes"),
    Transition(State.WAITING, Event.REPLACEMENT_READY, State.SWITCHING,
               "the replacement is ready"),
    Transition(State.WAITING, Event.REPLACEMENT_BLOCKED, State.SWITCHING,
               "the old pod holds the quota or the volume"),
    Transition(State.WAITING, Event.SIGTERM_UNANSWERED, State.SWITCHING,
               "the operator does not answer a SIGTERM"),

    Transition(State.SWITCHING, Event.ATTEMPT_ENDING, State.STOPPING,
               "the sync step is decided, or a worker is gone"),
    Transition(State.SWITCHING, Event.NOTICE_WITHDRAWN, State.IDLE,
               "the notice is withdrawn"),
    Transition(State.SWITCHING, Event.NO_REASON_TO_SWITCH, State.WAITING,
               "the reason to switch has passed"),
)
# fmt: on


def advance(state: State, events: Container[Event]) -> State:
    """Returns a handover's next state, given its current state and the events that are true now."""
    return state_machine.advance(TRANSITIONS, state, events)


def state_of(request: Request | None) -> State:
    """Returns the handover state that is stored in a save request."""
    if request is None:
        return State.IDLE
    if request.interrupts:
        return State.SWITCHING
    return State.IDLE if request.switch_at is None else State.WAITING


def with_state(request: Request, state: State) -> Request | None:
    """Returns a copy of a preemption notice's save request that records a handover's `state`.

    `state_of` reads the state back. The result is None for `IDLE`, in which no request is stored.
    For `WAITING`, the caller must already have set `request.switch_at`.
    """
    if state is State.IDLE:
        return None
    if state.interrupts:
        return replace(request, interrupts=True, switch_at=None, terminating=())
    return replace(request, interrupts=False)


def clock_events(request: Request, now: float) -> set[Event]:
    """Returns the event `TIME_UP` if a handover has run out of time, and otherwise an empty set.

    `request.switch_at` is the time at which the job stops waiting for the replacement pod.
    """
    is_due = request.switch_at is not None and now >= request.switch_at
    return {Event.TIME_UP} if is_due else set()
