"""The arithmetic of layouts, for every rank of any mesh, with no processes."""

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laststep.torch._parallel.layout import (
    Group,
    Layout,
    UnclearLayout,
    from_data_group,
    from_groups,
    role_of,
)
from laststep.torch._parallel.resize import describe, source_of

NAMES = ["pp", "dp_replicate", "dp_shard", "cp", "tp"]


@given(st.permutations(NAMES), st.lists(st.integers(1, 3), min_size=5, max_size=5), st.data())
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
def test_every_rank_derives_the_table_that_the_whole_mesh_shows(names, sizes, data):
    mesh = numpy.arange(numpy.prod(sizes)).reshape(sizes)
    rank = data.draw(st.integers(0, mesh.size - 1))
    place = numpy.unravel_index(rank, sizes)
    groups = [
        Group(name, role_of(name), tuple(mesh[(*place[:n], slice(None), *place[n + 1 :])].tolist()))
        for n, name in enumerate(names)
    ]
    model = [n for n, name in enumerate(names) if not name.startswith("dp")]
    table = numpy.moveaxis(mesh, model, range(3)).reshape(numpy.prod([sizes[n] for n in model]), -1)
    layout = from_groups(groups, rank, mesh.size)
    assert layout.rows == tuple(map(tuple, table.tolist()))
    assert layout.names == tuple(f"{names[n]}={sizes[n]}" for n in model if sizes[n] > 1)
    assert from_data_group(layout.rows[layout.place(rank)[0]], mesh.size).rows == layout.rows


def test_a_group_that_no_mesh_has_is_unclear():
    with pytest.raises(UnclearLayout, match=r"\[0, 1, 3\] is not a slice of a regular mesh"):
        from_data_group([0, 1, 3], 6)


def two_stages(replicas):
    return Layout((tuple(range(replicas)), tuple(range(replicas, 2 * replicas))), ("pp=2",))


@pytest.mark.parametrize(("before", "after"), [(2, 1), (5, 2), (7, 3), (2, 5), (3, 4)])
def test_the_new_ranks_together_compare_all_replicas_of_each_stage(before, after):
    index = {"world_size": 2 * before, "layout": describe(two_stages(before))}
    connected = {rank: {rank} for rank in range(2 * before)}
    for rank in range(2 * after):
        source = source_of(rank, 2 * after, two_stages(after), index)
        assert (source.writer // before, source.is_new) == (rank // after, rank % after >= before)
        for other in source.compared:
            union = connected[source.writer] | connected[other]
            connected |= dict.fromkeys(union, union)
    assert [sorted(connected[rank]) for rank in (0, before)] == [
        *map(list, two_stages(before).rows)
    ]
