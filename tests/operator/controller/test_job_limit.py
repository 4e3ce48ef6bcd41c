"""Each namespace's share of the limit of running jobs."""

from collections import Counter

import pytest

from laststep_operator.controller.cache.informer_cache import InformerCache
from laststep_operator.controller.job_limit import refusal
from laststep_operator.kube.notice_sources import Rules
from tests.operator.api.jobs import manifest


def fill(namespaces, most, shared=True):
    running = Counter()
    for namespace in namespaces:
        while refusal(running, namespace, most, shared) is None:
            running[namespace] += 1
    return list(running.values())


@pytest.mark.parametrize(
    ("most", "taken"),
    [(2000, [1600, 320, 64, 13, 2, 1]), (10, [8, 1, 1]), (2, [1, 1]), (1, [1])],
)
def test_a_namespace_leaves_room_for_the_next_and_all_keep_to_the_limit(most, taken):
    assert fill("abcdefgh", most) == taken


def test_the_only_namespace_that_is_served_may_take_the_whole_limit():
    assert fill("a", 2000, shared=False) == [2000]


def test_a_namespace_past_its_share_is_named_and_stops_only_itself():
    running = {"sweep": 5000}
    assert refusal(running, "sweep", 2000, True)
    assert "the namespace sweep has used its share" in refusal({"sweep": 1600}, "sweep", 2000, True)
    assert refusal(running, "other", 2000, True) is None


def test_only_pods_that_a_job_owns_take_a_place():
    informer_cache = InformerCache(Rules(), lambda *_: None)
    job = manifest({})
    job["metadata"] = {"namespace": "a", "name": "gpt", "uid": "job", "generation": 1}
    job["metadata"]["resourceVersion"] = "1"
    informer_cache.jobs.put(job)

    def pod(name, job_name, owner):
        metadata = {"namespace": "a", "name": name, "uid": name, "resourceVersion": "2"}
        metadata["labels"] = {"laststep.dev/job": job_name}
        metadata["ownerReferences"] = [{"kind": "TrainingJob", "uid": owner}]
        return {"metadata": metadata, "spec": {"containers": [{"name": "c"}]}}

    informer_cache.pods.put(pod("labelled", "no-such-job", "none"))
    informer_cache.pods.put(pod("left-behind", "gpt", "earlier"))
    assert informer_cache.admitted_by_namespace == {}
    informer_cache.pods.put(worker := pod("worker", "gpt", "job"))
    assert informer_cache.admitted_by_namespace == {"a": 1}
    informer_cache.pods.deleted(worker)
    assert (informer_cache.admitted_by_namespace, informer_cache.admitted_jobs) == ({}, set())
