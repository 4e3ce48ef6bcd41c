"""Keeps each job's NetworkPolicy current after the job's pods have been created."""

import asyncio
import logging
from typing import NoReturn

from laststep_operator.controller.cache.informer_cache import InformerCache
from laststep_operator.kube import network_policy
from laststep_operator.kube.client import Api, ApiError
from laststep_operator.kube.network_policy import Isolation
from laststep_store.schema.keys import JobKey

log = logging.getLogger(__name__)

CHECK_SECONDS = 5.0


async def keep_current(api: Api, isolation: Isolation, informer_cache: InformerCache) -> NoReturn:
    """Updates the NetworkPolicy of each job with pods, at the start and as its pods change."""
    applied: dict[JobKey, tuple[str, str | None]] = {}
    while True:
        applied = {key: applied[key] for key in applied.keys() & informer_cache.admitted_jobs}
        for key in list(informer_cache.admitted_jobs):
            await asyncio.sleep(0)
            job, pods = informer_cache.job(key), informer_cache.pods_of(key)
            if not (job and job.spec) or job.deleting:
                continue
            first = network_policy.owner_pod(job.uid, pods)
            if (owners := (job.uid, first.uid if first else None)) == applied.get(key):
                continue
            try:
                await network_policy.apply(api, isolation, key, job.uid, job.spec, pods)
            except ApiError as error:
                if error.is_transient or error.status >= 500:
                    continue
                log.warning("cannot write the NetworkPolicy: %s", error, extra={"job": str(key)})
            applied[key] = owners
        await asyncio.sleep(CHECK_SECONDS)
