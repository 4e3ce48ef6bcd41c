"""LightningCLI may overwrite its `config.yaml` in a job, whose attempts share a log folder."""

from types import SimpleNamespace

import pytest

from laststep_common.protocol.messages import SOCKET_VARIABLE


@pytest.mark.slow
@pytest.mark.parametrize("in_job", [True, False])
def test_the_callback_allows_that_only_in_a_job(monkeypatch, in_job):
    from lightning.pytorch.cli import SaveConfigCallback

    from laststep.lightning import Callback

    monkeypatch.delenv(SOCKET_VARIABLE, raising=False)
    if in_job:
        monkeypatch.setenv(SOCKET_VARIABLE, "unused")
    callback, saver = Callback(), SaveConfigCallback(None, None)

    callback.setup(SimpleNamespace(callbacks=[callback, saver]), None, "validate")

    assert saver.overwrite == in_job
