"""Staging memory within the container's limit. The cgroup's files are fakes in a folder."""

import pytest
import torch

from laststep.torch import State
from laststep_common import host_memory
from tests.pytorch.ranks import checkpoint_at
from tests.pytorch.test_memory import load, prepared, weights

MIB = 1 << 20
SIZE = 2 * MIB  # elements, so 8 MiB


class Machine:
    def __init__(self, folder):
        self._folder = folder
        self.write("proc/meminfo", "MemTotal: 1048576 kB\nMemAvailable: 1048576 kB\n")
        self.write("proc/self/cgroup", "0::/\n")

    def write(self, name, text):
        (path := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def limit(self, limit, used, cache=0, cgroup="."):
        self.write(f"cgroup/{cgroup}/memory.max", f"{limit * MIB if limit else 'max'}\n")
        self.write(f"cgroup/{cgroup}/memory.current", f"{used * MIB}\n")
        counters = f"shmem {used * MIB}\nactive_file 0\ninactive_file {cache * MIB}\n"
        self.write(f"cgroup/{cgroup}/memory.stat", counters)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "PROC", tmp_path / "proc")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "PIECE_BYTES", MIB)
    return Machine(tmp_path)


def room():
    return max(size for size in range(1025) if host_memory.has_room(size * MIB, 0))


def test_the_page_cache_counts_as_free_and_a_tmpfs_does_not(machine):
    machine.limit(100, used=90, cache=30)
    assert room() == 40


def test_without_a_limit_the_nodes_memory_counts(machine):
    machine.limit(None, used=90)
    machine.write("proc/meminfo", "MemTotal: 1048576 kB\nMemAvailable: 204800 kB\n")
    assert room() == 200


def test_a_privileged_container_finds_its_own_cgroup_and_its_pods(machine):
    machine.write("proc/self/cgroup", "0::/pod/trainer\n")
    machine.limit(100, used=10, cgroup="pod/trainer")
    assert room() == 90
    machine.limit(120, used=70, cgroup="pod")
    assert room() == 50


def test_cgroups_of_version_1_are_read_too(machine):
    machine.write("proc/self/cgroup", "4:cpu,cpuacct:/other\n3:memory:/kubepods/trainer\n")
    machine.write("cgroup/memory/memory.limit_in_bytes", f"{100 * MIB}\n")
    machine.write("cgroup/memory/memory.usage_in_bytes", f"{90 * MIB}\n")
    machine.write("cgroup/memory/memory.stat", f"total_inactive_file {5 * MIB}\n")
    assert room() == 15


def test_a_rank_gives_up_when_the_others_take_the_room_meanwhile(machine):
    machine.limit(100, used=0)
    taken = []

    def allocate_beside_seven_others(offset, length):
        taken.append(length)
        machine.limit(100, used=8 * len(taken))

    assert not host_memory.take(0, 20 * MIB, 0.1, allocate_beside_seven_others)
    assert 8 * sum(taken) <= 90 * MIB


def test_a_share_that_does_not_fit_is_written_without_a_copy(machine, tmp_path, caplog):
    machine.limit(100, used=85)
    state = State(values=[values := weights(1, SIZE)])
    assert [prepared(state), prepared(state)] == [None, None]
    saving = state.save(checkpoint := checkpoint_at(tmp_path / "a"))
    assert saving.done(), "training may change the tensors as soon as `save` returns"
    values.zero_()

    assert torch.equal(load(checkpoint), weights(1, SIZE))
    assert caplog.text.count("does not fit in the container's memory") == 1


def test_in_a_tight_container_staging_waits_for_what_the_first_step_needs(machine, caplog):
    machine.limit(100, used=45)
    state = State(values=[weights(1, SIZE)])
    assert prepared(state) is None
    machine.limit(100, used=80)
    assert prepared(state)
    assert not caplog.text
