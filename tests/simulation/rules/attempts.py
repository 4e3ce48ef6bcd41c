"""Lists the mutations that break the operator's rules for attempts and handovers."""

from tests.simulation.mutations import Mutation
from tests.simulation.rules.jobs import UNSAVED

EDITS = "laststep_operator.plan.edits"
FAILURE_POLICY = "laststep_operator.plan.attempt.failure_policy"
HANDOVER = "laststep_operator.plan.preemption.handover"
OUTCOME = "laststep_operator.plan.attempt.outcome"
PLANNER = "laststep_operator.plan.planner"
VIEW = "laststep_operator.plan.attempt.view"

MUTATIONS = [
    Mutation(
        "a_handover_switches_before_the_deadline",
        HANDOVER,
        "notice.deadline - math.ceil(margin)",
        "notice.deadline",
        "late_replacement",
        "HandoverLosesNoStep",
        UNSAVED | {"workers": 1, "synchronised": True},
    ),
    Mutation(
        "an_unreachable_store_says_nothing",
        PLANNER,
        "            self._wait_for_store()\n",
        '            if self.status.phase == "Running":\n'
        "                self._record_end(ends.store_reset(snapshot))\n"
        "            self._wait_for_store()\n",
        "store_outage",
        "DoNoHarm",
    ),
    Mutation(
        "a_lapsed_lease_alone_is_no_loss",
        VIEW,
        "snapshot.is_on_dead_node(pod) and not self.advancing",
        "not alive and not self.advancing",
        "sidecar_kill",
        "DoNoHarm",
    ),
    Mutation(
        "a_job_that_advances_is_left_alone",
        VIEW,
        "snapshot.is_on_dead_node(pod) and not self.advancing",
        "snapshot.is_on_dead_node(pod)",
        "isolation",
        "DoNoHarm",
        UNSAVED | {"workers": 2, "ranks_per_worker": 1, "step_seconds": 3.0},
    ),
    Mutation(
        "every_worker_answers_before_an_exit_is_judged",
        OUTCOME,
        "if silent and left > 0:",
        "if False:",
        "node_kill",
        "InterruptionsAreFree",
    ),
    Mutation(
        "a_lost_worker_comes_before_exit_codes",
        OUTCOME,
        "return ends.worker_lost(view, lost[0])",
        "pass",
        "node_kill",
        "InterruptionsAreFree",
    ),
    Mutation(
        "a_signal_comes_before_its_consequences",
        FAILURE_POLICY,
        "return exit.code in (1, -signal.SIGABRT),",
        "return exit.code not in (1, -signal.SIGABRT),",
        "rank_kill",
        "InterruptionsAreFree",
    ),
    Mutation(
        "an_interruption_is_no_success",
        OUTCOME,
        "if view.all_succeeded() and not progress",
        "if (view.all_succeeded() or view.interrupted) and not progress",
        "eviction",
        "InterruptionsAreFree",
    ),
    Mutation(
        "a_lost_worker_is_a_preemption",
        FAILURE_POLICY,
        "failed = end.cause in FAILURES",
        'failed = end.cause in (*FAILURES, "WorkerLost")',
        "node_kill",
        "InterruptionsAreFree",
    ),
    Mutation(
        "a_failed_interruption_does_not_end_the_attempt",
        OUTCOME,
        "or failures or view.hang)",
        "or failures or view.hang or (view.request and ends._last_save_error(view)))",
        "storage_refuses template_change",
        "NothingHeldIsLost",
    ),
    Mutation(
        "a_refused_edit_leaves_the_job_running",
        EDITS,
        "if trial.refusal:",
        "if False:",
        "refused_edit",
        "DoNoHarm",
    ),
]
