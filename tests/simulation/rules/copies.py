"""Lists the mutations that break the rules for the copies of saves in the job's pods."""

from tests.simulation.mutations import Mutation
from tests.simulation.rules.jobs import LAGGING

DUTIES = "laststep_sidecar.worker.copies.duties"
LOCAL_TIER = "laststep_sidecar.storage.tiers.local"
LOST_STEPS = "laststep_operator.plan.status.lost_steps"
PLANNER = "laststep_operator.plan.planner"
PROTECTION = "laststep_sidecar.coordinator.checkpoints.protection"
RECONCILE = "laststep_sidecar.coordinator.checkpoints.reconcile"
REPLICATOR = "laststep_sidecar.worker.copies.replicator"
UPLOAD_HOLD = "laststep_operator.plan.upload_hold"

MUTATIONS = [
    Mutation(
        "a_protected_shard_is_on_two_nodes",
        PROTECTION,
        ">= (1 if at_risk else 2)",
        ">= 1",
        "firewall",
        "ProtectedMeansSafe",
        LAGGING,
    ),
    Mutation(
        "a_copy_under_notice_protects_nothing",
        PROTECTION,
        " and peer.uid not in leaving and peer.node not in doomed",
        "",
        "notice_on_all_nodes",
        "ProtectedMeansSafe",
        LAGGING,
    ),
    Mutation(
        "a_protected_save_has_every_shard",
        PROTECTION,
        "            and save.is_whole\n",
        "",
        "sidecar_pause",
        "ProtectedMeansSafe",
        LAGGING,
    ),
    Mutation(
        "a_notice_does_not_wait_for_the_storage",
        REPLICATOR,
        "while await self._offer_next():",
        "while False:",
        "eviction",
        "NoticeLosesNoStep",
        LAGGING,
    ),
    Mutation(
        "a_save_in_the_pods_is_inherited",
        RECONCILE,
        "candidates.append(Candidate(save.name, save.origin, save.save))",
        "pass",
        "rank_kill",
        "NewestSaveIsResumed LastCopyIsKept",
        LAGGING,
    ),
    Mutation(
        "a_copy_is_verified_when_it_is_fetched",
        LOCAL_TIER,
        'Repository.compare(f"{key.name}/{file.name}", found, file)',
        "pass",
        "changed_byte",
        "OneStep",
        LAGGING,
    ),
    Mutation(
        "a_pod_keeps_the_protected_save",
        DUTIES,
        "        if protected and protected.name == shard.key.name:\n            return False",
        "        if protected and protected.name == shard.key.name:\n            return True",
        "hint",
        "LastCopyIsKept",
        LAGGING,
    ),
    Mutation(
        "a_pod_deletes_the_shards_that_are_replaced",
        DUTIES,
        "if not is_passed and newer < (1 if is_alone else NEWEST_KEPT):",
        "if True:",
        "hint",
        "MemoryIsBounded",
        LAGGING | {"steps": 20},
    ),
    Mutation(
        "a_stale_attempt_is_refused_by_its_peers",
        REPLICATOR,
        "sender.attempt < attempt.number or sender.uid not in",
        "sender.uid not in",
        "partition rank_kill",
        "StaleAttemptCopiesNothing",
        LAGGING | {"workers": 3},
    ),
    Mutation(
        "a_pod_that_uploads_is_not_deleted",
        UPLOAD_HOLD,
        "if not _ends_any(action, kept)]",
        "]",
        "rank_kill suspension",
        "LastCopyIsKept",
        LAGGING,
    ),
    Mutation(
        "a_job_is_suspended_only_after_its_uploads",
        PLANNER,
        "if not uploads.awaited(snapshot, self.status):",
        "if True:",
        "rank_kill suspension",
        "LastCopyIsKept",
        LAGGING,
    ),
    Mutation(
        "a_lost_protected_save_counts_as_lost_steps",
        LOST_STEPS,
        "if (more := assumed.step - max(kept, 0)) > 0:",
        "if (more := 0) > 0:",
        "node_and_holder_kill",
        "LostStepsAreCounted",
        LAGGING | {"workers": 3},
    ),
]
