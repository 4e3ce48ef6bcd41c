"""Lists the mutations that break the rules of sync rounds and of the store's transactions."""

from tests.simulation.mutations import Mutation
from tests.simulation.rules.jobs import RACING, SAVING, UNSAVED

RECORD_CACHE = "laststep_store.schema.record_cache"
ROUNDS = "laststep_sidecar.coordinator.rounds"
SYNC = "laststep_sidecar.coordinator.sync"

MUTATIONS = [
    Mutation(
        "the_coordinator_answers_every_request",
        ROUNDS,
        'if request.token in ("", self.attempt.token)]',
        "if False]",
        "notice",
        "NoticeLosesNoStep",
        UNSAVED | {"workers": 1},
    ),
    Mutation(
        "a_handover_saves_at_once",
        ROUNDS,
        "is not None and rounds.saved_for_sigterm",
        "is not None",
        "late_replacement",
        "NoticeLosesNoStep",
        UNSAVED | {"workers": 1},
    ),
    Mutation(
        "the_highest_vote_is_decided", ROUNDS, "max(fences)", "min(fences)", "hint", "OneStep"
    ),
    Mutation(
        "a_decision_needs_every_vote",
        ROUNDS,
        "len(fences) == len(inputs.reports)",
        "fences",
        "hint delay",
        "OneStep",
        RACING | {"workers": 3},
    ),
    Mutation(
        "a_round_ends_by_compare_and_swap",
        SYNC,
        ".swap(keys.ROUNDS,",
        ".put(keys.ROUNDS,",
        "hint uncertain_writes",
        "OneStep Progress DoNoHarm InterruptionsAreFree",
        RACING,
    ),
    Mutation(
        "decisions_are_kept_and_replayed",
        ROUNDS,
        "open=True)\n    return rounds",
        "open=True)\n    return replace(rounds, decisions=()) if rounds.decisions else rounds",
        "hint sidecar_kill",
        "OneStep",
    ),
    Mutation(
        "a_stop_has_a_least_step",
        ROUNDS,
        "max(highest_fence, pending.stop.step if pending.stop else 0)",
        "highest_fence",
        "",
        "SameResult",
    ),
    Mutation(
        "a_calm_round_needs_every_lease",
        ROUNDS,
        "and (pending.urgent or inputs.all_alive)",
        "",
        "sidecar_kill hint",
        "OrderlyRounds",
    ),
    Mutation(
        "an_aborted_round_keeps_its_requests",
        ROUNDS,
        "closed=number, aborts=",
        "closed=number, answered=tuple(r.id for r in inputs.requests), aborts=",
        "sidecar_kill hint",
        "OrderlyRounds",
    ),
    Mutation(
        "an_aborted_round_backs_off",
        ROUNDS,
        "backoff_seconds(rounds.aborts, 1.0, MAX_BACKOFF_SECONDS)",
        "0",
        "sidecar_kill",
        "OrderlyRounds",
    ),
    Mutation(
        "a_notice_before_the_first_step_saves_nothing",
        ROUNDS,
        "return rounds_after(inputs.attempt, rounds, Event.INTERRUPTED_EARLY)",
        "return rounds",
        "template_change",
        "DoNoHarm Progress",
    ),
    Mutation(
        "order_comes_from_the_sequence_number",
        RECORD_CACHE,
        "key=lambda commit: commit.sequence",
        "key=lambda commit: commit.uuid",
        "rank_kill",
        "CommittedMeansWhole",
    ),
    Mutation(
        "the_token_guards_history",
        RECORD_CACHE,
        "if token is not None:",
        "if False:",
        "zombie rank_kill delay",
        "OnlyTheCurrentAttemptWrites",
        SAVING,
    ),
    Mutation(
        "a_failed_interruption_gets_another_round",
        ROUNDS,
        "return _withdraw(rounds, failed)",
        "pass",
        "failed_save sigterm",
        "NothingHeldIsLost",
        UNSAVED | {"workers": 1, "step_seconds": 3.0},
    ),
]
