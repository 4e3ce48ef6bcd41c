"""Writes jobs and pods, and caches each answer so that the next plan sees the write."""

from laststep_operator.api.names import API_VERSION, JOB_LABEL, KIND, WORKER_LABEL
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.controller.cache.informer_cache import InformerCache
from laststep_operator.kube.client import (
    SLOW_REQUEST_SECONDS,
    STRICT,
    Api,
    ApiError,
    Body,
    core_path,
    job_path,
)
from laststep_operator.plan.actions import DeletePod, LabelWorker
from laststep_store.schema.keys import JobKey


class Writes:
    """Makes the operator's writes to TrainingJobs and Pods, and updates the informer cache."""

    def __init__(self, api: Api, informer_cache: InformerCache) -> None:
        self._api = api
        self._informer_cache = informer_cache

    async def status(self, key: JobKey, version: int, status: TrainingJobStatus) -> bool:
        """Writes a job's status, provided that the job's resource version is still `version`.

        Returns `False` if the job has changed since, or is gone.
        """
        body = {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "metadata": {"name": key.name, "resourceVersion": str(version)},
            "status": status.model_dump(mode="json", exclude_none=True),
        }
        try:
            self._informer_cache.jobs.put(
                await self._api.request("PUT", f"{job_path(key)}/status", body)
            )
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            await self.refresh_job(key)
            return False
        return True

    async def refresh_job(self, key: JobKey) -> None:
        """Reads a job from the API server, and updates or removes it in the informer cache."""
        name = key.namespace, key.name
        known = self._informer_cache.jobs.entry(name)
        if body := await self._api.find(job_path(key)):
            self._informer_cache.jobs.put(body)
        elif known:
            self._informer_cache.jobs.forget(name, known.uid)

    async def create_pod(self, key: JobKey, manifest: Body) -> None:
        """Creates a pod. It is no error if this job already has a pod of that name."""
        path = core_path(key.namespace, "pods")
        try:
            body = await self._api.request(
                "POST", path, manifest, params=STRICT, seconds=SLOW_REQUEST_SECONDS
            )
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise
            existing = await self._api.find(f"{path}/{manifest['metadata']['name']}")
            # No watch would ever show another owner's pod of this name, so the status must name it.
            if not existing or existing["metadata"].get("labels", {}).get(JOB_LABEL) != key.name:
                raise
            body = existing
        self._informer_cache.pods.put(body)

    async def label_worker(self, key: JobKey, action: LabelWorker) -> None:
        """Sets a pod's worker label, unless the pod is gone."""
        path = f"{core_path(key.namespace, 'pods')}/{action.name}"
        patch = {"metadata": {"uid": action.uid, "labels": {WORKER_LABEL: str(action.worker)}}}
        try:
            self._informer_cache.pods.put(
                await self._api.request(
                    "PATCH", path, patch, content_type="application/merge-patch+json"
                )
            )
        except ApiError as error:
            if error.status != 404:
                raise
            self._informer_cache.pods.forget((key.namespace, action.name), action.uid)

    async def delete_pod(self, key: JobKey, action: DeletePod) -> None:
        """Deletes a pod, unless it is gone or another pod has taken its name."""
        path = f"{core_path(key.namespace, 'pods')}/{action.name}"
        body = await self._api.delete(path, action.uid, gracePeriodSeconds=action.grace_seconds)
        if body:
            self._informer_cache.pods.put(body)
        else:
            self._informer_cache.pods.forget((key.namespace, action.name), action.uid)

    async def delete_job(self, key: JobKey, uid: str) -> None:
        """Deletes the TrainingJob with this UID, and leaves its pods to garbage collection."""
        await self._api.delete(job_path(key), uid, propagationPolicy="Background")
        await self.refresh_job(key)
