"""Lists the mutations that break the rules of a rescue."""

from tests.simulation.mutations import Mutation
from tests.simulation.rules.jobs import RESCUED

ADOPTION = "laststep_sidecar.coordinator.checkpoints.adoption"
RESCUE = "laststep_operator.plan.attempt.rescue"
RESCUE_STATE = "laststep._runtime.rescue_state"
TRAINING_THREAD = "laststep._runtime.training_thread"

MUTATIONS = [
    Mutation(
        "a_share_needs_the_record_of_its_step",
        RESCUE_STATE,
        "each.step == step and ",
        "",
        "rank_kill",
        "OneFaultLosesNoStep RescueIsOfOneBoundary OneStep",
        RESCUED,
    ),
    Mutation(
        "the_boundary_before_the_last_is_kept",
        RESCUE_STATE,
        "len(self._boundaries) < KEPT_BOUNDARIES",
        "not self._boundaries",
        "rank_kill",
        "OneFaultLosesNoStep",
        RESCUED,
    ),
    Mutation(
        "a_script_that_has_raised_waits_for_the_rescue",
        RESCUE_STATE,
        "return self._is_exiting",
        "return False",
        "rank_kill",
        "OneFaultLosesNoStep",
        RESCUED,
    ),
    Mutation(
        "the_newest_common_step_is_rescued",
        RESCUE,
        "    if not whole:",
        "    if not (whole := whole[:1]):",
        "node_kill",
        "OneFaultLosesNoStep",
        RESCUED,
    ),
    Mutation(
        "a_member_that_does_not_answer_is_not_waited_for",
        RESCUE,
        'OFFER_SECONDS if rescue.stage == "offer" else ',
        "",
        "device_abort",
        "RescueEnds",
        RESCUED,
    ),
    Mutation(
        "a_rescue_is_not_resumed_after_an_error_of_a_gpu",
        ADOPTION,
        "c.origin.attempt in unsound",
        "False",
        "device_abort",
        "NoRescueAfterDeviceError",
        RESCUED | {"save_seconds": 2.0},
    ),
    Mutation(
        "a_rescue_passes_over_no_save_that_may_be_the_best",
        TRAINING_THREAD,
        'request and state.orders.best_metric != ""',
        "False",
        "rank_kill",
        "RescueIsOfOneBoundary",
        RESCUED
        | {"only_if_best": True, "manual_saves": (3, 6), "background": True, "save_seconds": 2.0},
    ),
]
