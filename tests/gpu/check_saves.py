"""Checks the copies between a device and host memory, and restores in place, in one process."""

import dataclasses
import os
import threading
import warnings

import pytest
import torch
from torch import nn

from laststep._runtime import run_ahead
from laststep._telemetry.metrics import Metrics, snapshot, to_float
from laststep.torch import State
from laststep.torch._checkpoint import buffers
from tests.pytorch.ranks import checkpoint_at, same

CYCLES = 1_000_000_000
"""Keeps a GPU busy for about half a second."""


class Training:
    """A small model with its optimizer, whose step a CUDA graph can capture."""

    def __init__(self, device, dtype=torch.float32):
        torch.manual_seed(0)
        self.device, is_gpu = device, device == "cuda"
        self.model = nn.Sequential(nn.Linear(256, 300), nn.Linear(300, 1)).to(device, dtype)
        rate = torch.tensor(0.01, device=device) if is_gpu else 0.01
        self.optimizer = torch.optim.Adam(self.model.parameters(), rate, capturable=is_gpu)
        self.batch = torch.rand(8, 256, device=device, dtype=dtype)
        self.state = State(model=self.model, optimizer=self.optimizer)

    def step(self):
        self.optimizer.zero_grad()
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()

    def captured_step(self):
        """Warms up, and returns a function that replays a step."""
        if self.device == "cpu":
            self.step()
            return self.step
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self.step()
        torch.cuda.current_stream().wait_stream(stream)
        self.optimizer.zero_grad()
        with torch.cuda.graph(graph):
            self.step()
        return graph.replay

    def tensors(self):
        moments = [each for state in self.optimizer.state.values() for each in state.values()]
        return [*self.model.parameters(), *moments]

    def values(self):
        return [each.detach().to("cpu", copy=True) for each in self.tensors()]


def keep_busy(device):
    if device == "cuda":
        torch.cuda._sleep(CYCLES)


@pytest.mark.parametrize("path", ["staging", "blocking", "memory tier"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_save_holds_its_own_step_while_the_device_runs_on(
    device, dtype, path, tmp_path, memory, monkeypatch
):
    monkeypatch.setattr(buffers, "PIN_BYTES", 64 << 10)  # so that tensors cross pinned ranges
    twin, training = Training(device, dtype), Training(device, dtype)
    checkpoint = checkpoint_at(tmp_path, blocking=path == "blocking")
    if path == "memory tier":
        (memory / "save").mkdir()
        checkpoint = dataclasses.replace(checkpoint, directory=memory / "save", memory=memory)
        training.state.use_memory_tier(memory)
    training.step()
    training.state.prepare()
    keep_busy(device)
    training.step()

    written = training.state.save(checkpoint)
    training.step()
    written.result()

    twin.step(), twin.step()
    resumed = Training(device, dtype)
    resumed.state.load(checkpoint)
    assert same(resumed.values(), twin.values())
    assert [each.device for each in resumed.tensors()] == [each.device for each in twin.tensors()]


def test_a_captured_step_goes_on_exactly_after_a_restore_in_place(device, tmp_path):
    training = Training(device)
    replay = training.captured_step()
    replay()
    training.state.save(checkpoint_at(tmp_path)).result()
    replay(), replay()
    expected, addresses = training.values(), [each.data_ptr() for each in training.tensors()]

    training.state.load(checkpoint_at(tmp_path))
    replay(), replay()

    assert [each.data_ptr() for each in training.tensors()] == addresses
    assert same(training.values(), expected)


def test_a_nan_on_the_device_marks_the_save(device, tmp_path):
    training, checkpoint = Training(device), checkpoint_at(tmp_path)
    training.step()
    training.model[0].weight.data[3, 3] = float("nan")

    training.state.save(checkpoint).result()

    assert checkpoint.not_finite


def test_a_reported_tensor_is_read_as_it_was_when_reported(device):
    metrics, loss = Metrics(), torch.zeros((), device=device)
    keep_busy(device)
    metrics.update({"loss": loss.add_(1)})
    loss.add_(1)

    while not metrics.latest():
        metrics.catch_up()

    assert metrics.latest() == {"loss": 1.0}


@pytest.mark.needs(cuda=True)
def test_memory_is_pinned_in_several_calls(monkeypatch):
    monkeypatch.setattr(buffers, "PIN_BYTES", 1 << 20)
    buffer = buffers.private_buffer(3 << 20)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        buffer.pin(torch.device("cuda", 0))

    assert len(buffer._pinned) == 3
    assert buffer.bytes.is_pinned()


@pytest.mark.needs(cuda=True)
def test_a_file_of_the_memory_tier_can_be_pinned(memory):
    with (memory / "file").open("w+b") as file:
        os.posix_fallocate(file.fileno(), 0, 4 << 20)
        buffer = buffers.file_buffer(file.fileno(), 4 << 20)

    buffer.pin(torch.device("cuda", 0))

    assert buffer.bytes.is_pinned()


@pytest.mark.needs(cuda=True)
@pytest.mark.parametrize("work", ["reads a metric", "pins memory"])
def test_a_thread_of_ours_does_not_void_a_capture(work):
    total, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    reported, buffer = snapshot(total + 1), buffers.private_buffer(1 << 20)
    reader = threading.Thread(target=to_float, args=[reported])

    with torch.cuda.graph(graph):
        total += 1
        if work == "reads a metric":
            reader.start()
            reader.join()
        else:
            buffer.start_pinning(total.device)
            buffer._pinner.join()
        total += 1
    graph.replay()

    assert total.item() == 2


@pytest.mark.needs(cuda=True)
def test_the_host_stays_within_two_slow_steps_of_the_gpu():
    held, events = torch.zeros(1, device="cuda"), []
    end_step = run_ahead.limiter(held)
    for _ in range(5):
        keep_busy("cuda")
        events.append(torch.cuda.Event())
        events[-1].record()
        end_step()
        assert all(event.query() for event in events[:-2])
