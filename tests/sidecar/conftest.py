import pytest

from laststep_store.kv.etcd.connection import Connection
from tests.sidecar.rig import Rig
from tests.support.etcd import Etcd


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path / "checkpoints") as rig:
        yield rig


@pytest.fixture(scope="package")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def etcd_rig(tmp_path, etcd):
    connection = Connection(tuple(etcd.endpoints), ca=etcd.environ()["LASTSTEP_STORE_CA"])
    with Rig(tmp_path / "checkpoints", connection) as rig:
        yield rig
