"""Lists the mutations that break the rules for frequent saves."""

from tests.simulation.mutations import Mutation
from tests.simulation.rules.jobs import FREQUENT

COPIER = "laststep_sidecar.worker.copies.frequent_copier"
INHERITANCE = "laststep_sidecar.coordinator.checkpoints.inheritance"
ORIGIN = "laststep_sidecar.storage.origin"
REPORT = "laststep_sidecar.worker.report"
RETENTION = "laststep_sidecar.worker.copies.frequent"
SCHEDULE = "laststep._runtime.frequent_schedule"
WORKER = "laststep_sidecar.worker.state"

SLOW_COPIES = FREQUENT | {
    "save_seconds": 0.5,
    "step_seconds": 0.2,
    "steps": 120,
    "background": True,
}
"""A job whose copies take several steps."""

SHARED_STEPS = FREQUENT | {
    "manual_saves": tuple(range(3, 14)),
    "saves_between_steps": True,
    "only_if_best": True,
    "storage": "throttled",
}
"""A job whose regular saves follow frequent ones of the same step, and are never protected."""

MUTATIONS = [
    Mutation(
        "a_frequent_save_is_copied",
        COPIER,
        "await tier.put(shard, memory, is_cancelled)",
        "pass",
        "",
        "NodeLossCostsFewSteps",
        FREQUENT,
    ),
    Mutation(
        "a_frequent_save_is_inherited",
        INHERITANCE,
        "each.is_finite or not each.save.frequent",
        "not each.save.frequent",
        "node_kill",
        "NewestSaveIsResumed",
        FREQUENT,
    ),
    Mutation(
        "a_frequent_save_replaces_another_only_after_its_midpoint",
        SCHEDULE,
        " if save.is_copied and step > save.midpoint)",
        ")",
        "",
        "NodeLossCostsFewSteps",
        FREQUENT,
    ),
    Mutation(
        "a_notice_keeps_the_last_protected_frequent_save",
        WORKER,
        "if self.has_leaving_member:",
        "if False:",
        "late_replacement",
        "NodeLossCostsFewSteps",
        SLOW_COPIES,
    ),
    Mutation(
        "a_pod_deletes_the_frequent_saves_that_are_replaced",
        RETENTION,
        "if s.result.save.step < oldest or newer(s) >= MAX_KEPT]",
        "if False]",
        "",
        "MemoryIsBounded",
        FREQUENT,
    ),
    Mutation(
        "the_ranks_folder_of_a_frequent_save_is_deleted",
        COPIER,
        "step_of(name) <= step",
        "False",
        "",
        "MemoryIsBounded",
        FREQUENT,
    ),
    Mutation(
        "a_frequent_save_is_in_no_report",
        WORKER,
        " if not self.is_frequent(each.shard)]",
        "]",
        "",
        "FrequentSavesAreSilent",
        FREQUENT,
    ),
    Mutation(
        "a_frequent_save_makes_no_report_urgent",
        REPORT,
        "frequent=report.frequent and FrequentReport(),",
        "",
        "",
        "FrequentSavesAreSilent",
        FREQUENT,
    ),
    Mutation(
        "only_one_save_of_a_place_is_committed",
        ORIGIN,
        "        save = Save(sequence - self.first_sequence",
        "        if sequence == self.last_sequence and name == frequent_name(self.token, step):\n"
        "            return True\n"
        "        save = Save(sequence - self.first_sequence",
        "rank_kill",
        "OneCheckpointInEachPlace",
        SHARED_STEPS,
    ),
]
