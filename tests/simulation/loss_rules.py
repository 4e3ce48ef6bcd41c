"""The mutations for the rules that keep a job from giving up steps that it still holds."""

from tests.simulation.mutations import Mutation

THREAD = "tests.simulation.trainer"
ROUNDS = "laststep_sidecar.coordinator.rounds"
ENDINGS = "laststep_operator.plan.attempt.outcome"
LOST = "NothingHeldIsLost"

LOSS_MUTATIONS = [
    Mutation(
        "ranks_train_on_after_a_failed_interruption",
        THREAD,
        "save.interrupts and not rank.orders.save_error",
        "save.interrupts",
        "storage_refuses suspension",
        LOST,
    ),
    Mutation(
        "a_failed_interruption_does_not_end_the_attempt",
        ENDINGS,
        "if self.gone or failures or self.hang:",
        "if self.gone or failures or self.hang or (self.request and self._last_error()):",
        "storage_refuses template_change",
        LOST,
    ),
    Mutation(
        "a_failed_final_save_is_repeated",
        THREAD,
        "            failures += 1\n",
        '            raise Crash("the last save failed")\n',
        "storage_refuses",
        LOST,
    ),
    Mutation(
        "a_failed_interruption_gets_another_round",
        ROUNDS,
        "return _withdraw(rounds, failed)",
        "pass",
        "failed_save storage_refuses sigterm",
        LOST,
    ),
    Mutation(
        "a_finished_save_is_adopted",
        "laststep_sidecar.coordinator.checkpoints.adoption",
        "return sorted(own, key=lambda each: each.save.ordinal)",
        "return []",
        "store_outage node_kill",
        LOST,
    ),
    Mutation(
        "the_newest_finished_save_is_resumed",
        "laststep_sidecar.coordinator.checkpoints.adoption",
        "key=lambda each: each.save.ordinal)",
        "key=lambda each: each.save.ordinal)[:1]",
        "sidecar_away node_kill",
        LOST,
    ),
    Mutation(
        "ranks_save_unasked",
        "laststep._runtime.sync_state",
        "self._max_unsaved_steps = here[-1].max_unsaved_steps",
        "pass",
        "sidecar_away",
        LOST,
    ),
    Mutation(
        "training_goes_on_while_the_bucket_is_away",
        "laststep_sidecar.worker.uploads.queue",
        "if store_is_up and not (self.outage or self._is_slow(now)):",
        "if True:",
        "bucket_outage",
        "DoNoHarm",
    ),
    Mutation(
        "a_refused_edit_leaves_the_job_running",
        "laststep_operator.plan.edits",
        "if trial.refusal:",
        "if False:",
        "refused_edit",
        "DoNoHarm",
    ),
]
