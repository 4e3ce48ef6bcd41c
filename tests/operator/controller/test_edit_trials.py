"""Trials of an edit, against a real API server with the operator's own rights."""

from dataclasses import replace

import pytest

from laststep_operator.api.job import parse_spec
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.kube import edit_trials
from laststep_operator.kube.client import ApiError, core_path
from laststep_operator.plan.actions import TryEdit
from laststep_operator.plan.objects import JobView
from laststep_store.schema.keys import JobKey
from tests.operator.controller.helpers import eventually, items, patch

EDIT = TryEdit("gpt-try", "node-1")
NEW_IMAGE = replace(EDIT, images=(("image", "newer"),))


async def run(api, namespace, action, **trainer):
    trainer = {"name": "trainer", "image": "newer", "command": ["python"]} | trainer
    spec = parse_spec({"spec": {"template": {"spec": {"containers": [trainer]}}}})
    job = JobView(JobKey(namespace, "gpt"), "uid", 1, spec, TrainingJobStatus())
    return await edit_trials.run(api, job, action, "laststep:test", "Never")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"imagePullPolicy": "always"}, "spec.containers[0].imagePullPolicy"),
        ({"workdir": "/data"}, 'unknown field "spec.containers[0].workdir"'),
    ],
)
async def test_a_wrong_pod_is_refused_and_nothing_is_created(api, namespace, change, words):
    assert words in (await run(api, namespace, NEW_IMAGE, **change)).refusal
    assert await items(api, namespace, "pods") == []


async def test_a_quota_that_the_old_pods_have_used_up_holds_no_edit_back(api, admin, namespace):
    quotas, hard = core_path(namespace, "resourcequotas"), {"hard": {"pods": "2"}}
    await admin.request("POST", quotas, {"metadata": {"name": "full"}, "spec": hard})
    await patch(admin, f"{quotas}/full/status", {"status": hard | {"used": {"pods": "2"}}})

    async def check_is_forbidden():
        await edit_trials.end(api, namespace, EDIT.name)
        trial = await run(api, namespace, NEW_IMAGE)
        assert trial.refusal is None
        return trial.asked_for_images and trial.pulling_since is None

    await eventually(check_is_forbidden)


async def test_a_server_error_does_not_let_an_image_pass_unchecked(api, namespace, monkeypatch):
    request = api.request

    async def fail_the_real_creation(method, *arguments, **options):
        if method == "POST" and "params" not in options:
            raise ApiError(500, "InternalError", "etcdserver: leader changed")
        return await request(method, *arguments, **options)

    monkeypatch.setattr(api, "request", fail_the_real_creation)
    with pytest.raises(ApiError, match="leader changed"):
        await run(api, namespace, NEW_IMAGE)


async def test_the_image_check_takes_no_gpu_and_reports_what_its_kubelet_says(
    api, admin, namespace
):
    gpus = {"resources": {"limits": {"nvidia.com/gpu": 8}}}
    assert (await run(api, namespace, NEW_IMAGE, **gpus)).pulling_since
    [pod] = await items(api, namespace, "pods")
    assert (pod["spec"]["nodeName"], "gpu" in str(pod["spec"])) == ("node-1", False)

    async def after(**state):
        container = {"name": "image-0", "state": {"waiting": None} | state}
        status = {"status": {"containerStatuses": [container]}}
        await patch(admin, f"{core_path(namespace, 'pods')}/{EDIT.name}/status", status)
        trial = await run(api, namespace, NEW_IMAGE, **gpus)
        return trial.pull_errors, trial.pulling_since is not None

    missing = {"reason": "ErrImagePull", "message": "not found"}
    assert await after(waiting=missing) == ({"newer": "ErrImagePull: not found"}, True)
    assert await after(waiting=missing | {"message": "no match for platform"}) == ({}, True)
    assert await after(terminated={"exitCode": 128, "reason": "StartError"}) == ({}, False)

    # A further edit gets a check of its own.
    assert (await run(api, namespace, NEW_IMAGE)).pulling_since
    await edit_trials.end(api, namespace, EDIT.name)
    assert await items(api, namespace, "pods") == []
