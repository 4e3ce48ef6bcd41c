"""The agent as a process, between a metadata service on loopback and a real API server."""

import json
import os
import subprocess
import sys

import pytest

from laststep_operator.api.notice_annotation import NOTICE_ANNOTATION
from laststep_operator.kube.notice_sources import Rules
from laststep_operator.kube.views import node_view
from laststep_operator.node_agent.node import OwnNode
from tests.operator.node_agent.mocks import GcpService
from tests.support.wait import until

AGENT = [sys.executable, "-m", "laststep_operator.node_agent", "--cloud=gcp"]


@pytest.fixture
def node(api_server):
    body = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "agent-node"}}
    api_server.kubectl("create", "-f-", input=body)
    yield lambda: json.loads(api_server.kubectl("get", "node/agent-node", "-ojson").stdout)
    api_server.kubectl("delete", "node/agent-node")


def annotate(api_server, value):
    api_server.kubectl("annotate", "--overwrite", "node/agent-node", f"{NOTICE_ANNOTATION}={value}")


def test_it_raises_keeps_and_withdraws_a_notice(api_server, node):
    def sources():
        return [notice.source for notice in node_view(node(), Rules()).notices]

    agents = "node agent: GCP spot preemption"
    env = os.environ | {
        "KUBECONFIG": str(api_server.kubeconfig),
        "LASTSTEP_NODE_NAME": "agent-node",
    }
    with GcpService() as service:
        agent = subprocess.Popen([*AGENT, f"--endpoint={service.url}"], env=env)
        try:
            service.items["preempted"] = "TRUE"
            until(lambda: sources() == [agents])

            service.outage = 503
            service.requests.clear()
            until(lambda: len(service.requests) >= 4)
            assert sources() == [agents]

            service.items["preempted"], service.outage = "FALSE", None
            until(lambda: NOTICE_ANNOTATION not in node()["metadata"].get("annotations", {}))

            annotate(api_server, "hint bad fan")
            service.items["preempted"] = "TRUE"
            until(lambda: sources() == [f"annotation {NOTICE_ANNOTATION}=hint", agents])
            service.items["preempted"] = "FALSE"
            until(lambda: node()["metadata"]["annotations"][NOTICE_ANNOTATION] == "hint bad fan")

            agent.terminate()
            assert agent.wait(60) == 0
        finally:
            agent.kill()
            agent.wait()


def test_an_annotation_written_during_an_edit_is_not_lost(api_server, node, monkeypatch):
    def edit(value):
        if value is None:
            annotate(api_server, "mine")
        return f"{value} and more"

    monkeypatch.setenv("KUBECONFIG", str(api_server.kubeconfig))
    OwnNode("agent-node").edit_annotation(edit)
    assert node()["metadata"]["annotations"][NOTICE_ANNOTATION] == "mine and more"


def test_it_says_when_it_does_not_know_its_node():
    env = os.environ | {"LASTSTEP_NODE_NAME": ""}
    with GcpService() as service:
        result = subprocess.run(
            [*AGENT, f"--endpoint={service.url}"], env=env, capture_output=True, text=True
        )
    assert result.returncode == 2
    assert "LASTSTEP_NODE_NAME" in result.stderr
