"""Reads reported GPU tensors with stand-ins for `torch.cuda` and for the driver."""

import contextlib
import ctypes
import sys
import threading
import types

import pytest

from laststep._telemetry import graph_capture
from laststep._telemetry.metrics import Metrics

GLOBAL, RELAXED = 0, 2


class Cuda:
    """Stands in for `torch.cuda` and the driver, and notes each call with its thread's mode."""

    def __init__(self):
        self.calls, self.is_capturing, self._modes = [], False, {}

    def note(self, call):
        is_training_thread = threading.current_thread() is threading.main_thread()
        self.calls.append(
            (call, is_training_thread, self._modes.get(threading.get_ident(), GLOBAL))
        )

    def cuThreadExchangeStreamCaptureMode(self, reference):
        mode, thread = reference._obj, threading.get_ident()
        mode.value, self._modes[thread] = self._modes.get(thread, GLOBAL), mode.value
        return 0

    def Event(self, blocking):
        return types.SimpleNamespace(
            record=lambda stream: self.note("record"), synchronize=lambda: self.note("wait")
        )

    def device(self, device):
        return contextlib.nullcontext()

    def current_stream(self, device):
        return None

    def is_current_stream_capturing(self):
        return self.is_capturing


class GpuTensor:
    is_cuda, device = True, 0

    def __init__(self, cuda, value):
        self._cuda, self._value = cuda, value

    def __float__(self):
        raise AssertionError("this would wait for the GPU in an unsafe way")

    def detach(self):
        return self

    def to(self, device, non_blocking):
        self._cuda.note("copy")
        return types.SimpleNamespace(item=lambda: self._value)


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(ctypes, "CDLL", lambda name, mode: cuda)
    return cuda


def test_the_training_thread_copies_a_metric_and_another_waits_in_the_relaxed_mode(cuda):
    metrics = Metrics()

    metrics.update({"loss": GpuTensor(cuda, 0.5)})
    metrics.catch_up()

    assert metrics.latest() == {"loss": 0.5}
    assert cuda.calls == [
        ("copy", True, GLOBAL),
        ("record", True, GLOBAL),
        ("wait", False, RELAXED),
    ]


def test_a_metric_that_is_reported_during_a_capture_is_left_out(cuda):
    metrics, cuda.is_capturing = Metrics(), True

    metrics.update({"loss": GpuTensor(cuda, 0.5)})

    assert (metrics.latest(), cuda.calls) == ({}, [])


def test_a_thread_gets_its_own_mode_back(cuda):
    with graph_capture.relaxed():
        cuda.note("inside")
    cuda.note("after")

    assert [mode for *_, mode in cuda.calls] == [RELAXED, GLOBAL]
