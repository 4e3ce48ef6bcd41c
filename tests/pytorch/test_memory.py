"""Saves into the memory tier, through a rank's pool of files."""

import contextlib
import dataclasses
import errno
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from laststep.torch import State
from laststep.torch._checkpoint import buffers, file_plan, pool
from laststep.torch._checkpoint.pool import Pool
from laststep.torch._parallel.ranks import rank_and_world_size
from laststep_common.formats import shared_memory
from tests.pytorch.ranks import checkpoint_at, run_ranks, same

MIB = 1 << 20
SIZE = 300_001
both_ways = pytest.mark.parametrize("blocking", [False, True], ids=["background", "blocking"])


@pytest.fixture
def tier(tmp_path, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    (folder := tmp_path / "memory").mkdir()
    yield folder
    shared_memory.clear(folder)


def limit(monkeypatch, budget):
    def has_room(memory, size, training=True):
        return shared_memory.size_of(memory) + size <= budget

    monkeypatch.setattr(shared_memory, "has_room", has_room)


def weights(value, size=SIZE):
    return torch.arange(float(size)) + value


def prepared(state):
    """Does what `State.prepare` does, and waits for the result."""
    return state._writer.prepare(state._collect(*rank_and_world_size())[1]).result()


def ready_state(tier, **items):
    state = State(**items)
    state.use_memory_tier(tier)
    assert prepared(state)
    return state


def save(state, tier, name, **fields):
    checkpoint = dataclasses.replace(checkpoint_at(tier / name), memory=tier, **fields)
    state.save(checkpoint).result()
    return checkpoint


def load(checkpoint):
    values = []
    State(values=values).load(checkpoint)
    return values[0]


def inodes(paths):
    return {path.stat().st_ino for path in paths}


def pool_files(tier):
    return sorted(tier.glob(f"{shared_memory.POOL}/{os.environ.get('LOCAL_RANK', 0)}/*.tensors"))


def tensor_files(checkpoint):
    return sorted(checkpoint.directory.glob(f"rank-{checkpoint.rank:05d}/*.safetensors"))


@both_ways
def test_a_save_is_the_prepared_files_and_they_are_real_safetensors(tier, monkeypatch, blocking):
    monkeypatch.setattr(file_plan, "_SMALLEST_FILE", 300 << 10)
    values = [weights(1), torch.arange(7, dtype=torch.uint8), torch.randn(30, 7).T]
    state = ready_state(tier, values=values)
    before = inodes(pool_files(tier))
    checkpoint = save(state, tier, "a", blocking=blocking)

    files = tensor_files(checkpoint)
    assert (len(files), len(before)) == (3, 6)
    assert inodes(files) < before == inodes(pool_files(tier))
    assert [(file.name, file.size, file.checksum) for file in checkpoint.declared[:-1]] == [
        (f"rank-00000/{path.name}", path.stat().st_size, None) for path in files
    ]
    parts = [load_file(path) for path in files]
    for number, tensor in enumerate(values):
        key = f"values/{number}"
        assert same(torch.cat([part[key] for part in parts if key in part]), tensor)
    assert torch.equal(load(checkpoint), weights(1))
    assert shared_memory.announced(tier) == {"0": pytest.approx(4 * SIZE, rel=0.05)}


def test_a_file_is_used_again_only_once_no_checkpoint_links_it(tier, monkeypatch):
    monkeypatch.setattr(Pool, "grow", lambda _: None)
    state = ready_state(tier, values=[values := weights(0)])
    saved = []
    for name in "abc":
        saved.append(save(state, tier, name))
        values += 1
    assert [load(each)[0] for each in saved] == [0, 1, 2]
    before = pool_files(tier)
    assert len(before) == 3

    shutil.rmtree(tier / "a")
    assert load(save(state, tier, "d"))[0] == 3
    assert pool_files(tier) == before

    for name in "bc":
        shutil.rmtree(tier / name)
    Pool.of(tier).trim()
    assert pool_files(tier) == before

    limit(monkeypatch, 3.5 * 4 * SIZE)
    Pool.of(tier).trim()
    assert sorted(path.stat().st_nlink for path in pool_files(tier)) == [1, 2]


@pytest.mark.parametrize(
    ("ranks", "generations", "links"),
    [(1, 4.5, [2, 2]), (1, 5.5, [1, 2, 2]), (2, 6.5, [2, 2]), (2, 7.5, [1, 2, 2])],
)
def test_the_pool_grows_ahead_of_a_save_if_a_peers_copies_would_still_fit(
    tier, monkeypatch, ranks, generations, links
):
    for rank in reversed(range(ranks)):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        shared_memory.announce(tier, 4 * SIZE)
    monkeypatch.setattr(pool, "_TRIM_SECONDS", 3600)
    limit(monkeypatch, generations * 4 * SIZE)
    state = ready_state(tier, values=[weights(0)])
    for name in "ab":
        save(state, tier, name)

    for _ in range(2):
        with contextlib.suppress(OSError):
            Pool.of(tier).grow()

    assert sorted(path.stat().st_nlink for path in pool_files(tier)) == links


def test_a_little_growth_takes_no_new_file_and_no_page_is_dropped(tier):
    state = ready_state(tier, values=(values := [weights(1, 3 * MIB), torch.ones(1)]))
    pages = {path: -(-path.stat().st_size // 4096) for path in pool_files(tier)}
    for length in 2000, 5:
        values[1] = torch.ones(length)
        (path,) = tensor_files(save(state, tier, "a"))
        assert same(load_file(path)["values/1"], values[1])
        assert {path: -(-path.stat().st_size // 4096) for path in pool_files(tier)} == pages
        shutil.rmtree(tier / "a")


def restarted_rank(tier, name, size):
    state = ready_state(tier, values=[weights(ord(name), size)])
    return [path.name for path in pool_files(tier)], save(state, tier, name).directory


def test_a_restarted_rank_reuses_the_files_that_suit_it_and_keeps_the_last_save(tier):
    (first, a), (second, b), (third, _) = (
        run_ranks(1, restarted_rank, tier, *each)[0]
        for each in [("a", SIZE), ("b", SIZE), ("c", 2 * SIZE)]
    )
    assert first == second
    assert len(third) == 2
    assert set(third).isdisjoint(first)
    assert [load(checkpoint_at(each))[0] for each in (a, b)] == [ord("a"), ord("b")]


def test_a_second_process_of_the_same_rank_leaves_the_pool_alone(tier):
    ready_state(tier, values=[weights(1)])
    before = pool_files(tier)
    ((after, folder),) = run_ranks(1, restarted_rank, tier, "a", SIZE)
    checkpoint = checkpoint_at(folder)
    assert after == [path.name for path in before]
    assert inodes(tensor_files(checkpoint)).isdisjoint(inodes(before))
    assert load(checkpoint)[0] == ord("a")


def test_if_two_generations_do_not_fit_saves_go_to_the_storage(tier, tmp_path, monkeypatch, caplog):
    limit(monkeypatch, 6 * SIZE)
    state = State(values=[weights(1)])
    state.use_memory_tier(tier)
    assert (prepared(state), caplog.text) == (False, ""), "the first step may yet leave room"
    assert not prepared(state)

    assert pool_files(tier) == []
    assert not shared_memory.has_room(tier, shared_memory.need(tier))
    assert caplog.text.count("no room for two copies") == 1
    state.save(checkpoint := checkpoint_at(tmp_path / "a")).result()
    assert torch.equal(load(checkpoint), weights(1))


@both_ways
def test_without_room_a_save_fails_in_its_future_and_harms_no_other(tier, monkeypatch, blocking):
    limit(monkeypatch, 10 * SIZE)
    state = ready_state(tier, values=[values := weights(1)])
    kept = [save(state, tier, name) for name in "ab"]
    values += 1
    third = dataclasses.replace(checkpoint_at(tier / "c", blocking=blocking), memory=tier)

    assert state.save(third).exception().errno == errno.ENOSPC

    assert (third.declared, len(pool_files(tier))) == ([], 2)
    assert [load(each)[0] for each in kept] == [1, 1]
    shutil.rmtree(tier / "a")
    assert load(save(state, tier, "d"))[0] == 2


@both_ways
def test_a_save_that_fails_frees_its_files(tier, blocking):
    state = ready_state(tier, values=[weights(1)])
    (tier / "file").touch()
    with pytest.raises(NotADirectoryError):
        save(state, tier, "file/a", blocking=blocking)
    assert [each.is_free for each in Pool.of(tier)._files] == [True, True]


def test_spare_files_are_freed_when_the_tier_is_over_its_budget(tier, monkeypatch):
    checkpoint = save(ready_state(tier, values=[weights(1)]), tier, "a")
    limit(monkeypatch, 6 * SIZE)
    Pool.of(tier).trim()
    assert inodes(pool_files(tier)) == inodes(tensor_files(checkpoint))


def test_a_state_that_saves_only_a_part_for_a_framework_announces_nothing(tier):
    checkpoint = save(State(values=[weights(1)]), tier, "a")
    assert shared_memory.announced(tier) == {}
    assert torch.equal(load(checkpoint), weights(1))


def test_memory_is_pinned_in_chunks_and_no_copy_crosses_their_edges(monkeypatch):
    calls, copies, copy = [], [], torch.Tensor.copy_
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, length, _: calls.append((address, length)) or 0,
        cudaHostUnregister=calls.append,
    )

    def note_copy(target, *args, **kwargs):
        copies.append((target.data_ptr() - base, target.nbytes))
        return copy(target, *args, **kwargs)

    monkeypatch.setattr(buffers, "PIN_BYTES", 4096)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.Tensor, "copy_", note_copy)
    buffer = buffers.private_buffer(5 * 4096)
    base, data = buffer.address, torch.randn(7, 200, 3).permute(2, 1, 0)
    for _ in range(2):
        buffer.start_pinning(torch.device("cuda"))
    buffer._pinner.join()
    buffer.put(12, data)

    assert calls == [(base + 4096 * number, 4096) for number in range(5)]
    assert bytes(buffer.view[12 : 12 + data.nbytes]) == data.contiguous().numpy().tobytes()
    assert all(start // 4096 == (start + length - 1) // 4096 for start, length in copies)
    assert sum(length for _, length in copies) == data.nbytes
    del calls[:], buffer
    assert calls == [base + 4096 * number for number in range(5)]


def as_a_pod_holds_it(checkpoint, folder):
    """Returns a copy of a checkpoint without the files that are private to other ranks."""
    declared = [None] * checkpoint.world_size
    dist.all_gather_object(declared, checkpoint.declared)
    folder /= f"pod-{checkpoint.rank}"
    for file in (file for files in declared for file in files):
        if file.readers is None or checkpoint.rank in file.readers:
            (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(checkpoint.directory / file.name, folder / file.name)
    assert len(list(folder.glob("*/state.json"))) == 1
    return checkpoint_at(folder)


def save_while_one_rank_leaves(tier, folder):
    os.environ["LOCAL_RANK"] = str(rank := dist.get_rank())
    file_plan._SMALLEST_FILE = 200 << 10
    mesh = init_device_mesh("cpu", (2, 2))

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(1000, 1000)
        shards = [
            distribute_tensor(torch.randn(8, 99), mesh, [Replicate(), Shard(0)]) for _ in "abcdef"
        ]
        items = {
            "model": DistributedDataParallel(model),
            "shards": shards,
            "own": weights(rank + seed),
        }
        return items, [*model.parameters(), *(each.to_local() for each in shards), items["own"]]

    (items, saved), (fresh, loaded) = build(1), build(2)
    state = ready_state(tier, **items)
    before = inodes(pool_files(tier))
    checkpoint = save(state, tier, "a", leaving=frozenset({0}))
    State(**fresh).load(as_a_pod_holds_it(checkpoint, folder))
    assert same(saved, loaded)
    files = tensor_files(checkpoint)
    new = sum(path.stat().st_size for path in files if path.stat().st_ino not in before)
    names = {name.split("/")[0] for path in files for name in load_file(path)}
    return names, {file.reader for file in checkpoint.declared}, new


def test_a_leaving_rank_writes_only_its_own_and_the_others_fill_their_pools(tier, tmp_path):
    leaving, *staying = run_ranks(4, save_while_one_rank_leaves, tier, tmp_path)
    assert leaving == ({"own", "$random"}, {0}, 0)
    for names, _, new in staying:
        assert "model" in names
        assert new < 300 << 10, "its part of the model is 1.3 MB"
    assert "shards" in staying[1][0]
