"""One process: what can be saved, what the files are, and what goes wrong."""

import copy
import errno
import fcntl
import json
import os
import resource
import signal
import zlib
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler

from laststep.torch import State
from laststep.torch._checkpoint import file_plan, writer
from laststep.torch._checkpoint.tensors import CODES
from laststep_common.formats.files import checksum_text
from laststep_common.formats.tensor_files import Box
from tests.pytorch.ranks import checkpoint_at, run_ranks, same

both_ways = pytest.mark.parametrize("blocking", [False, True], ids=["background", "blocking"])
Point = namedtuple("Point", "x y")


def transfer(folder, source, target, blocking=False):
    State(**source).save(checkpoint_at(folder, blocking=blocking)).result()
    State(**target).load(checkpoint_at(folder))


def numbers(dtype):
    is_packed = dtype == torch.float4_e2m1fn_x2  # to which torch cannot convert
    return torch.arange(7).byte().view(dtype) if is_packed else torch.arange(7).to(dtype)


def awkward_values():
    grid = torch.randn(300, 70, 3)
    return {
        "floats": [float("inf"), float("-inf"), float("nan"), -0.0, 0.1, 1.0],
        "keys": {1: "int", "1": "str", (1, "a"): "tuple", None: 0, 2.5: 1, "$tensor": "text"},
        "lookalike": {"$float": "inf"},
        "same names": {1: torch.ones(1), "1": torch.zeros(1)},
        "containers": [(1, (2,)), {3}, frozenset("a"), deque([1], 4), Counter("aab"), {}, ()],
        "ordered": OrderedDict(b=1, a=2),
        "leaves": [2**80, b"\0\xff", 1 - 2j, "\udc80é\n", Path("a/b"), True, None],
        "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3])],
        "numpy": [numpy.float32(0.1), numpy.arange(6).reshape(2, 3).T, numpy.arange(900.0)],
        "views": [grid, grid.permute(2, 0, 1), grid[::2, 1], grid[0, 0].expand(5, 3), grid[:0]],
        "scalar": torch.tensor(3),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "sparse": torch.eye(3).to_sparse(),
        "types": [numbers(dtype) for dtype in CODES],
    }


@both_ways
def test_values_keep_their_types_and_bits(tmp_path, blocking):
    values, restored = awkward_values(), {"stale": 1}
    transfer(tmp_path, {"values": values}, {"values": restored}, blocking)
    assert list(restored) == list(values)
    assert [key for key in values if not same(values[key], restored[key])] == []


def test_containers_are_refilled_in_place_unless_that_would_clobber_another_entry(tmp_path):
    def build():
        model, shared = nn.Linear(2, 2), []
        progress = {
            "weights": model.state_dict(),
            "bias": model.bias,
            "train": shared,
            "valid": shared,
            "counts": defaultdict(int),
            "point": Point(0, 0),
            "total": torch.zeros(2, 3).T,
        }
        return {"best": progress, "model": model}

    saved, fresh = build(), build()
    saved["best"] |= {"weights": nn.Linear(2, 2).state_dict(), "train": [1], "valid": [2]}
    saved["best"] |= {"point": Point(1, 2), "total": torch.randn(3, 2)}
    saved["best"]["counts"]["a"] += 1
    before = dict(fresh["best"])
    transfer(tmp_path, saved, fresh)
    assert same(saved["best"], fresh["best"])
    assert same(saved["model"].state_dict(), fresh["model"].state_dict())
    assert all(fresh["best"][key] is before[key] for key in ("bias", "train", "counts", "total"))


def test_arrays_and_sets_are_refilled_in_place(tmp_path):
    saved = {"small": numpy.ones(2), "in": [({1, 2}, numpy.arange(900.0))], "grown": numpy.ones(3)}
    small, seen, large = numpy.zeros(2), {9}, numpy.zeros(900)
    fresh = {"small": small, "in": [(seen, large)], "grown": numpy.zeros(1)}
    transfer(tmp_path, {"values": saved}, {"values": fresh})
    assert (small.tolist(), seen, large.tolist()) == ([1, 1], {1, 2}, list(range(900)))
    assert fresh["small"] is small
    assert same(fresh, saved)


def test_arrays_and_sets_that_share_memory_do_not_clobber_each_other(tmp_path):
    weight, grid, seen = torch.zeros(2), numpy.zeros((2, 2)), set()
    fresh = [
        weight.numpy(),
        grid[:, 0],
        grid[:, 1],
        grid[0],
        numpy.broadcast_to(0.0, 2),
        seen,
        seen,
    ]
    saved = [
        numpy.full(2, 5, "float32"),
        *(numpy.full(2, n) for n in (1.0, 2.0, 3.0, 4.0)),
        {1},
        {2},
    ]
    transfer(tmp_path, {"w": torch.ones(2), "values": saved}, {"w": weight, "values": fresh})
    assert same(fresh, saved)
    assert (weight.tolist(), grid.tolist(), seen) == ([1, 1], [[1, 2], [1, 2]], {1})


def small_model():
    model = nn.Sequential(nn.Conv2d(3, 3, 2), nn.Flatten(), nn.Linear(3, 3), nn.Linear(3, 3))
    model[3].weight = model[2].weight
    return model.to(memory_format=torch.channels_last)


SCHEDULES = {
    "cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [3]
    ),
}


@pytest.mark.parametrize(
    ("kind", "options", "schedule", "dtype"),
    [
        (torch.optim.AdamW, {"fused": True}, "cycle", torch.float32),
        (torch.optim.SGD, {"momentum": 0.9}, "cyclic", torch.float32),
        # Keeps a float32 number for each parameter, which load_state_dict would round.
        (torch.optim.NAdam, {}, "sequence", torch.bfloat16),
        (torch.optim.Adafactor, {}, "plateau", torch.float32),
    ],
)
@pytest.mark.parametrize("saved_at", [0, 2])
def test_training_goes_on_identically(tmp_path, kind, options, schedule, dtype, saved_at):
    def build():
        model = small_model().to(dtype)
        optimizer = kind(model.parameters(), lr=0.01, **options)
        return {
            "model": model,
            "training": {"optimizer": optimizer, "schedules": [SCHEDULES[schedule](optimizer)]},
            "scaler": torch.amp.GradScaler("cpu", growth_interval=3, enabled=dtype.itemsize > 2),
            "noise": torch.Generator().manual_seed(torch.seed()),
            "total": torch.zeros(()),
        }

    def train(items, steps):
        optimizer, (scheduler,) = items["training"].values()
        for _ in range(steps):
            x = torch.randn(4, 3, 2, 2, generator=items["noise"]) + torch.rand(())
            loss = items["model"](x.to(dtype)).square().mean()
            optimizer.zero_grad()
            items["scaler"].scale(loss).backward()
            items["scaler"].step(optimizer)
            items["scaler"].update()
            scheduler.step(*([1.0] if schedule == "plateau" else []))
            items["total"] += loss.item()
        states = [items[name].state_dict() for name in ("model", "scaler")]
        return [*states, optimizer.state_dict(), items["total"]]

    calm = build()
    train(calm, saved_at)
    saving = State(**calm).save(checkpoint_at(tmp_path))
    expected = train(calm, 4)
    saving.result()
    resumed = build()
    State(**resumed).load(checkpoint_at(tmp_path))
    assert same(expected, train(resumed, 4))


def test_a_background_save_holds_the_values_at_its_start(tmp_path):
    values = {"tensor": torch.ones(1000), "list": [1]}
    expected = copy.deepcopy(values)
    state = State(values=values)
    write = writer.write_share

    def after_a_change(*args):
        values["tensor"].zero_()
        values["list"].append(2)
        write(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "write_share", after_a_change)
        state.save(checkpoint_at(tmp_path)).result()
    assert not same(values, expected)
    state.load(checkpoint_at(tmp_path))
    assert same(values, expected)


@both_ways
@pytest.mark.parametrize("direct", ["direct", "refused"])
def test_files_are_declared_and_are_real_safetensors(tmp_path, monkeypatch, blocking, direct):
    monkeypatch.setattr(file_plan, "_SMALLEST_FILE", 100_000)
    monkeypatch.setattr(writer, "_CHUNK", 8192)
    if direct == "refused":
        write, flags = os.write, fcntl

        def no_direct_writes(descriptor, data):
            if flags.fcntl(descriptor, flags.F_GETFL) & os.O_DIRECT:
                raise OSError(errno.EINVAL, "Invalid argument")
            return write(descriptor, data[:5000])

        monkeypatch.setattr(os, "write", no_direct_writes)
    values = {str(dtype): numbers(dtype) for dtype in CODES}
    values["large"] = torch.randn(3001, 37).T
    checkpoint = checkpoint_at(tmp_path, blocking=blocking)
    State(values=values).save(checkpoint).result()

    files = {path: path.read_bytes() for path in sorted(tmp_path.glob("*/*"))}
    assert {(file.name, file.size, file.checksum) for file in checkpoint.declared} == {
        (str(path.relative_to(tmp_path)), len(data), checksum_text(zlib.crc32(data)))
        for path, data in files.items()
    }
    parts = [load_file(path) for path in files if path.name != "state.json"]
    assert len(parts) == 4
    for key, tensor in values.items():
        assert same(torch.cat([p[f"values/{key}"] for p in parts if f"values/{key}" in p]), tensor)


@given(st.data())
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
def test_any_box_can_be_copied_from_any_other(data):
    shape = data.draw(st.lists(st.integers(1, 4), max_size=4))
    whole = numpy.arange(numpy.prod(shape, dtype=int)).reshape(shape)

    def draw_box():
        starts = [data.draw(st.sampled_from([0, 0, *range(n)])) for n in shape]
        sizes = [
            n - a - data.draw(st.integers(0, n - a - 1)) for a, n in zip(starts, shape, strict=True)
        ]
        return Box(tuple(starts), tuple(sizes))

    def contents(box):
        spans = zip(box.offsets, box.shape, strict=True)
        return whole[tuple(slice(a, a + n) for a, n in spans)].flatten().tolist()

    source, target, limit = draw_box(), draw_box(), data.draw(st.integers(1, 9))
    blocks = list(source.blocks(limit))
    assert max(box.count for box in blocks) <= limit
    assert [value for box in blocks for value in contents(box)] == contents(source)
    copied = [None] * target.count
    if (overlap := source.overlap(target)).count:
        for start, to, count in overlap.runs(source, target):
            copied[to : to + count] = contents(source)[start : start + count]
    assert copied == [value if value in contents(source) else None for value in contents(target)]


def save_on_a_full_disk(folder, blocking):
    values = {"weights": torch.randn(100_000)}
    state = State(values=values)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (65_536, limits[1]))
    failed = checkpoint_at(folder / "full", blocking=blocking)
    with pytest.raises(OSError, match=r"too large.*tensors-00000"):
        state.save(failed).result()
    assert (failed.declared, list(failed.directory.iterdir())) == ([], [])
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    values["function"] = print
    assert "values/function" in str(state.save(failed).exception())
    del values["function"]
    state.save(checkpoint_at(folder / "next", blocking=blocking)).result()
    restored = {}
    State(values=restored).load(checkpoint_at(folder / "next"))
    return same(values, restored)


@both_ways
def test_a_failed_save_leaves_nothing_behind(tmp_path, blocking):
    assert run_ranks(1, save_on_a_full_disk, tmp_path, blocking) == [True]


def extra_memory(folder, blocking):
    State(warm=[torch.ones(9, 9).T]).save(
        checkpoint_at(folder / "warm", blocking=blocking)
    ).result()
    values = [torch.ones(24 << 20), torch.ones(2048, 4096).T]
    state = State(values=values)
    before = psutil.Process().memory_info().rss
    for step in range(2):
        state.save(checkpoint_at(folder / str(step), blocking=blocking)).result()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    peak = int(status["VmHWM"].split()[0]) * 1024
    return (peak - before) / sum(tensor.nbytes for tensor in values)


@pytest.mark.parametrize(("blocking", "limit"), [(True, 0.1), (False, 1.05)])
def test_a_save_stays_within_its_limit_of_extra_memory(tmp_path, blocking, limit):
    assert run_ranks(1, extra_memory, tmp_path, blocking)[0] < limit


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (3, r"thing is of type int.*State\(progress=progress\).*write progress\['thing'\]"),
        (None, r"thing is of type NoneType"),
        ({"a": [object()]}, r"thing/a/0 is a object, which cannot be saved without pickle"),
        ([nn.ReLU(), 3], r"thing/1 is of type int"),
        (nn.LazyLinear(3), r"thing/weight has no data yet"),
        (nn.Linear(1, 1, device="meta"), r"thing/weight has no data yet"),
        (torch.ones(1, dtype=torch.complex128), r"thing has type torch.complex128"),
    ],
)
def test_what_cannot_be_saved_is_refused_at_once(value, message):
    with pytest.raises(TypeError, match=message):
        State(thing=value)


def test_a_checkpoint_that_does_not_fit_lists_the_differences_and_loads_nothing(tmp_path):
    old = nn.ModuleDict({"a": nn.Linear(2, 3), "b": nn.Linear(1, 1, bias=False)})
    new = nn.ModuleDict({"a": nn.Linear(4, 3), "c": nn.Linear(1, 1)})
    before = copy.deepcopy(new.state_dict())
    with pytest.raises(ValueError, match="does not fit") as error:
        transfer(
            tmp_path,
            {"model": old, "sgd": torch.optim.SGD(old.parameters()), "x": [], "gone": {}},
            {"model": new, "sgd": torch.optim.SGD(new.parameters()), "x": torch.ones(1), "new": {}},
        )
    assert [line.strip() for line in str(error.value).splitlines()[1:]] == [
        "gone: only in the checkpoint",
        "model/b.weight: only in the checkpoint",
        "model/a.weight: float32 [3, 2] in the checkpoint, float32 [3, 4] now",
        "model/c.weight: not in the checkpoint",
        "model/c.bias: not in the checkpoint",
        "sgd: groups of [3] parameters in the checkpoint, [4] now",
        "x: container in the checkpoint, tensor now",
        "new: not in the checkpoint",
    ]
    assert same(before, new.state_dict())


def test_compiling_does_not_change_a_checkpoint(tmp_path):
    compiled, plain = small_model(), small_model()
    compiled[2] = torch.compile(compiled[2], backend="eager")
    transfer(tmp_path, {"model": torch.compile(compiled, backend="eager")}, {"model": plain})
    assert same(list(compiled.parameters()), list(plain.parameters()))


def test_a_later_format_is_refused(tmp_path):
    State().save(checkpoint_at(tmp_path)).result()
    index = tmp_path / "rank-00000/state.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"version": 2}))
    with pytest.raises(ValueError, match=r"version 2.*upgrade laststep"):
        State().load(checkpoint_at(tmp_path))
