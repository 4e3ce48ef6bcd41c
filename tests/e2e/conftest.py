"""Provides the `cluster` fixture, which by default runs pods as local processes.

LASTSTEP_E2E_KUBECONFIG selects a real cluster instead, which must have laststep installed.
LASTSTEP_E2E_IMAGE then names an image with Python, LASTSTEP_E2E_VOLUME a hostPath that the nodes
share, and LASTSTEP_E2E_VOLUME_ON_HOST the same folder's path on this machine.
"""

import os

import pytest

from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.process_cluster import ProcessCluster, process_cluster

KUBECONFIG = os.environ.get("LASTSTEP_E2E_KUBECONFIG")


def pytest_collection_modifyitems(config, items):
    """Keeps only the tests marked `kubelet` when a real cluster is used."""
    if KUBECONFIG:
        config.hook.pytest_deselected(
            items=[item for item in items if not item.get_closest_marker("kubelet")]
        )
        items[:] = [item for item in items if item.get_closest_marker("kubelet")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Adds the cluster's objects and logs to the report of a failed test."""
    report = yield
    cluster = getattr(item, "funcargs", {}).get("bare_cluster")
    if report.failed and call.when == "call" and cluster:
        try:
            report.sections.extend(each for each in cluster.describe() if each[1])
        except Exception as error:  # The test may have taken the API server down.
            report.sections.append(("cluster", f"could not be described: {error!r}"))
    return report


@pytest.fixture(scope="package")
def _running_cluster(tmp_path_factory):
    if KUBECONFIG:
        names = "IMAGE", "VOLUME", "VOLUME_ON_HOST"
        yield Cluster(KUBECONFIG, *(os.environ[f"LASTSTEP_E2E_{name}"] for name in names))
    else:
        with process_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
            yield cluster


@pytest.fixture(scope="package")
def _installed(_running_cluster):
    if isinstance(_running_cluster, ProcessCluster):
        _running_cluster.install()


@pytest.fixture
def bare_cluster(_running_cluster):
    """Yields the cluster with a fresh namespace, whether or not laststep is installed."""
    _running_cluster.begin()
    yield _running_cluster
    _running_cluster.end()


@pytest.fixture
def cluster(_installed, bare_cluster):
    """Returns the cluster with a fresh namespace and volume, and with the operator running."""
    return bare_cluster
