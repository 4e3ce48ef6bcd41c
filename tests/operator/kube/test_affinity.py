"""Which nodes a pod with the fallback may use: exactly the template's and the fallback's."""

import itertools

import pytest

from laststep_operator.api.placement import Fallback
from laststep_operator.kube.affinity import narrowed, widened

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
NODES = [
    {"capacity": capacity, "gpu": gpu, "zone": zone, "metadata.name": name}
    for capacity, gpu, zone, name in itertools.product(["spot", "fixed"], "AH", "ab", "xy")
]


def any_of(*terms):
    expressions = [
        [{"key": key, "operator": "In", "values": [value]} for key, value in term.items()]
        for term in terms
    ]
    return {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": each} for each in expressions]}}


def matches(term, node):
    asked = [*term.get("matchExpressions", []), *term.get("matchFields", [])]
    met = ((node[each["key"]] in each["values"]) == (each["operator"] == "In") for each in asked)
    return bool(asked) and all(met)


def pod_with(selector, affinity):
    return {"nodeSelector": selector, "affinity": {"nodeAffinity": affinity}}


def allows(pod, node):
    required = pod["affinity"]["nodeAffinity"].get(REQUIRED)
    fits = not required or any(matches(term, node) for term in required["nodeSelectorTerms"])
    return fits and pod["nodeSelector"].items() <= node.items()


SELECTORS = [{}, {"capacity": "spot"}, {"capacity": "spot", "gpu": "H"}, {"capacity": "fixed"}]
AFFINITIES = [{}, any_of({"zone": "a"}), any_of({"zone": "b", "gpu": "A"}, {"capacity": "spot"})]


@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("affinity", AFFINITIES)
def test_it_may_use_both_sets_of_nodes_and_prefers_its_own(selector, affinity):
    own = pod_with(selector, affinity)
    for labels, terms in itertools.product([None, *SELECTORS], [None, *AFFINITIES]):
        given = {"nodeSelector": labels, "nodeAffinity": terms, "tolerations": [{"key": "dear"}]}
        other = pod_with(
            selector if labels is None else labels, affinity if terms is None else terms
        )
        pod = narrowed(widened(own, Fallback.model_validate(given)), frozenset("y"), frozenset())
        assert pod["tolerations"] == [{"key": "dear"}]
        liked = [each["preference"] for each in pod["affinity"]["nodeAffinity"][PREFERRED]]
        scores = {True: [], False: []}
        for node in NODES:
            wanted = (allows(own, node) or allows(other, node)) and node["metadata.name"] != "y"
            assert allows(pod, node) == wanted, (given, node)
            if wanted:
                scores[allows(own, node)].append(sum(matches(term, node) for term in liked))
        assert all(mine > theirs for mine in scores[True] for theirs in scores[False]), given
