"""A running job's retention does not stop for someone who is looking."""

import shutil
from pathlib import Path

from laststep_sidecar.storage.backends.volume import Volume
from laststep_sidecar.storage.repository import Repository

RUN = Path(__file__).parents[1] / "fixtures" / "run-v1"


async def test_a_checkpoint_that_is_removed_during_a_listing_is_not_damaged(tmp_path):
    shutil.copytree(RUN, tmp_path, dirs_exist_ok=True)
    retention = Repository(Volume(tmp_path))
    doomed, *others = sorted((await retention.scan()).committed)

    class Overtaken(Volume):
        async def read(self, name):
            if name == f"{doomed}/laststep.manifest.json":
                await retention.remove(doomed)
            return await super().read(name)

    listing = await Repository(Overtaken(tmp_path)).scan()

    assert (sorted(listing.committed), listing.damaged) == (others, {})
