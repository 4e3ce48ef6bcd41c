"""When a job lifts the timeouts of PyTorch's process groups, and when it puts them back."""

import sys

import pytest

from laststep._runtime.collective_timeouts import LIFTED

SET_UP = """
import datetime, torch, torch.distributed as dist
minute = datetime.timedelta(minutes=1)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=minute)
groups = [dist.group.WORLD]
def seconds():
    return [g._get_backend(torch.device("cpu")).options._timeout.total_seconds() for g in groups]
"""


@pytest.mark.slow
def test_timeouts_are_lifted_from_join_to_the_end_of_the_loop(rig):
    (rank,) = rig.launch(workers=1)
    rank.run(f"import sys; sys.path += {sys.path!r}")  # the rig's ranks start without packages
    rank.begin(SET_UP, mode="exec").result(300)
    rank.do("join()")
    assert rank.do("seconds()") == [LIFTED.total_seconds()]
    rank.run("groups.append(dist.new_group(timeout=2 * minute))")
    rank.do("train(1)")
    assert rank.do("seconds()") == [LIFTED.total_seconds()] * 2
    rank.do("job.finish()")
    assert rank.do("seconds()") == [60, 120]
