import contextlib
import sys

import pytest

from laststep_common.protocol import messages
from laststep_sidecar.install import install_library
from tests.sdk.launchers import Launcher
from tests.sidecar.conftest import rig

__all__ = ["rig"]


@pytest.fixture(autouse=True)
def _outside_any_job(monkeypatch):
    for name in (messages.SOCKET_VARIABLE, "RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return install_library(tmp_path_factory.mktemp("a library"))


@pytest.fixture
def start(program, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda command, interpreter=sys.executable, **environment: Launcher(
            stack, tmp_path / "log", interpreter, program, command, environment
        )
