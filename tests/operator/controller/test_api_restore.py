import asyncio

import pytest

from laststep_operator.controller.cache import api_restore
from laststep_operator.kube.client import Api, load_configuration
from tests.operator.controller.helpers import eventually, running
from tests.support.control_plane import ControlPlane


async def test_a_restored_kubernetes_is_noticed_and_a_restarted_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(api_restore, "CHECK_SECONDS", 0.05)
    with ControlPlane(tmp_path, api_only=True) as plane:
        async with Api(await load_configuration(str(plane.kubeconfig))) as api:
            request, answers = api.request, []

            async def counted(*arguments, **options):
                answers.append(await request(*arguments, **options))
                return answers[-1]

            async def looked_again():
                count = len(answers)
                await eventually(lambda: len(answers) > count + 1)

            monkeypatch.setattr(api, "request", counted)
            async with running(api_restore.watch(api)) as [watching]:
                await looked_again()
                backup = await asyncio.to_thread(plane.back_up)
                await looked_again()
                for number in range(200):
                    body = {"metadata": {"name": f"after-{number}"}}
                    await request("POST", "/api/v1/namespaces/default/configmaps", body)
                await looked_again()
                assert not watching.done()

                await asyncio.to_thread(plane.restore, backup)
                with pytest.raises(
                    api_restore.ApiServerRestored, match="gone back from resource version"
                ):
                    await asyncio.wait_for(watching, 90)
