"""Lists the mutations that break the rules for spares and probes."""

from tests.simulation.mutations import Mutation
from tests.simulation.rules.jobs import PROBED

DETECTOR = "laststep_sidecar.probes.detector"
ELASTIC = "laststep_operator.plan.pods.elastic"
FROZEN_MEMBERS = "laststep_operator.plan.attempt.frozen_members"
POD_SET = "laststep_operator.plan.pods.pod_set"
REACHABILITY = "laststep_operator.plan.reachability"
SPARES = "laststep_operator.plan.pods.spares"
UNREACHABLE_MEMBERS = "laststep_operator.plan.attempt.unreachable_members"

MUTATIONS = [
    Mutation(
        "a_brief_network_fault_is_no_loss",
        DETECTOR,
        "t.missed >= MAX_UNANSWERED",
        "t.missed >= 2",
        "network_blip",
        "NoFalseAlarm",
        PROBED,
    ),
    Mutation(
        "one_witness_is_enough_on_two_nodes",
        REACHABILITY,
        "len(nodes) == 2 and",
        "False and",
        "node_kill",
        "GoesOnWithThePodsItHas",
        PROBED | {"workers": 2},
    ),
    Mutation(
        "an_unreachable_member_is_given_up",
        UNREACHABLE_MEMBERS,
        "return bool(lost) and",
        "return False and",
        "node_kill",
        "GoesOnWithThePodsItHas",
        PROBED,
    ),
    Mutation(
        "a_frozen_member_is_given_up",
        FROZEN_MEMBERS,
        "else uid in named",
        "else False",
        "worker_freeze",
        "FrozenWorkersAreFound",
        PROBED,
    ),
    Mutation(
        "a_spare_takes_the_place",
        SPARES,
        "if not (left := list(pods)):",
        "if not (left := []):",
        "node_kill",
        "GoesOnWithThePodsItHas",
        PROBED,
    ),
    Mutation(
        "a_promoted_spare_is_replaced",
        POD_SET,
        "adds_spares=is_lasting",
        "adds_spares=is_lasting and attempt.number == 1 and not places",
        "node_kill",
        "SparesAreReplaced",
        PROBED,
    ),
    Mutation(
        "a_notice_in_a_restart_waits_for_no_second_replacement",
        ELASTIC,
        "or _was_hit_again(snapshot, status, workers)",
        "",
        "notice_in_restart",
        "GoesOnWithThePodsItHas",
        PROBED | {"min_workers": 2},
    ),
]
