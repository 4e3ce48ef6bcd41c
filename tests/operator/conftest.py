import pytest

from tests.support.control_plane import ControlPlane


@pytest.fixture(scope="package")
def api_server(tmp_path_factory):
    """kube-apiserver and its etcd alone: for schemas, admission and RBAC."""
    with ControlPlane(tmp_path_factory.mktemp("api-server"), api_only=True) as plane:
        yield plane
