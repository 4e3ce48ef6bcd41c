"""Edits the notice annotation of the agent's own Node, which is its only use of Kubernetes."""

import os
from http import HTTPStatus

import tenacity
from kubernetes import client, config

from laststep_operator.api.notice_annotation import NOTICE_ANNOTATION
from laststep_operator.node_agent.relay import Edit

_TIMEOUT_SECONDS = 5


def _is_conflict(error: BaseException) -> bool:
    return isinstance(error, client.ApiException) and error.status == HTTPStatus.CONFLICT


class OwnNode:
    """The Node on which this agent runs."""

    def __init__(self, name: str) -> None:
        if kubeconfig := os.environ.get("KUBECONFIG"):
            config.load_kube_config(kubeconfig)  # type: ignore[no-untyped-call]
        else:
            config.load_incluster_config()  # type: ignore[no-untyped-call]
        self._api = client.CoreV1Api()
        self._name = name

    @tenacity.retry(
        retry=tenacity.retry_if_exception(_is_conflict),
        stop=tenacity.stop_after_attempt(5),
        reraise=True,
    )
    def edit_annotation(self, edit: Edit) -> None:
        """Sets the Node's notice annotation to `edit(current value)`, and retries on a conflict."""
        metadata = self._api.read_node(self._name, _request_timeout=_TIMEOUT_SECONDS).metadata
        assert metadata is not None
        present = (metadata.annotations or {}).get(NOTICE_ANNOTATION)
        if (wanted := edit(present)) != present:
            # The version makes the write fail if a person's annotation came in between.
            change = {
                "resourceVersion": metadata.resource_version,
                "annotations": {NOTICE_ANNOTATION: wanted},
            }
            self._api.patch_node(
                self._name,
                {"metadata": change},
                field_manager="laststep-agent",
                _request_timeout=_TIMEOUT_SECONDS,
            )
