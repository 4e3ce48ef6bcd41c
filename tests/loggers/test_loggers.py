"""Reported metrics reach a logger as one run across attempts, and never hold up training."""

import json
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from laststep._telemetry import logger_queue
from tests.support.local import laststep, manifest
from tests.support.wait import until

TRAINER = Path(__file__).with_name("trainer.py")


def run_through_a_preemption_and_a_kill(tmp_path, kind):
    checkpoint = {"path": "/data/job", "everySteps": 8}
    job = manifest(tmp_path, [TRAINER, kind, tmp_path / "logs"], workers=2, checkpoint=checkpoint)
    (tmp_path / "logs").mkdir()
    drills = ["--preempt-at", 10, "--kill-at", "22:1"]
    result = laststep("run", job, *drills, "-o", "json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["attempts"] == 3


def test_tensorboard_shows_one_run_with_each_step_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_through_a_preemption_and_a_kill(tmp_path, "tensorboard")

    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [point.step for point in events.Scalars("loss")] == list(range(30))
    assert events.Scalars("loss")[3].value == 0.25
    assert {point.value for point in events.Scalars("rank")} == {0}


def test_weights_and_biases_gets_one_run_with_no_step_twice(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run_through_a_preemption_and_a_kill(tmp_path, "wandb")

    files = sorted((tmp_path / "logs").glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    steps = [step for file in files for step in logged_steps(file)]
    assert steps == sorted(set(steps))
    # What the killed attempt had logged may be gone, but is not sent again from step 16.
    assert set(range(30)) - set(range(11, 22)) <= set(steps)
    assert next(logged_steps(files[-1])) in (21, 22)


def logged_steps(file):
    """The file is a LevelDB log: after 7 bytes, records with a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()[7:]
    while data:
        _, length, _ = struct.unpack_from("<IHB", data)
        record, data = Record.FromString(data[7 : 7 + length]), data[7 + length :]
        if record.HasField("history"):
            yield record.history.step.num


class Recorder:
    def __init__(self):
        self.rows, self.may_log, self.closed = [], threading.Event(), False

    def open(self, run, step):
        pass

    def log(self, step, metrics):
        self.may_log.wait()
        self.rows.append((step, metrics))

    def close(self, interrupted):
        self.closed = True


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(logger_queue, "time", clock := Clock())
    return clock


def test_a_fast_loop_is_thinned_and_does_not_wait_for_a_stuck_logger(clock):
    logger, step = Recorder(), 0
    fed = logger_queue.LoggerQueue(logger, "run", lambda: step, lambda: False)
    for step in range(1024):
        clock.now = step / 1024
        fed.offer(step, {"loss": step})
        if step == 500:
            fed.offer(step, {"val_loss": 0.5})
    assert logger.rows == []

    logger.may_log.set()
    fed.close()

    assert [step for step, row in logger.rows if "loss" in row] == list(range(0, 1024, 103))
    assert (500, {"val_loss": 0.5}) in logger.rows
    assert logger.closed


def test_a_logger_that_raises_is_reported_once_and_tried_again(clock, caplog, monkeypatch):
    monkeypatch.setattr(logger_queue, "REOPEN_SECONDS", 0)

    class Flaky(Recorder):
        down = True

        def open(self, run, step):
            was_down, self.down = self.down, False
            if was_down:
                raise ConnectionError

        def log(self, step, metrics):
            if step < 2:
                raise ConnectionError
            self.rows.append(step)

    logger = Flaky()
    fed = logger_queue.LoggerQueue(logger, "run", lambda: 3, lambda: False)
    for step in range(3):
        clock.now = step
        fed.offer(step, {"loss": 1.0})

    until(lambda: logger.rows == [2])
    fed.close()
    assert caplog.text.count("a logger failed") == 1


@pytest.mark.parametrize(
    ("logger", "package"), [("TensorBoard('x')", "tensorboard"), ("WandB()", "wandb")]
)
def test_a_missing_package_is_named(logger, package):
    library = str(Path(logger_queue.__file__).parents[2])
    code = f"import sys; sys.path.insert(0, {library!r}); import laststep.loggers as l; l.{logger}"
    result = subprocess.run([sys.executable, "-IS", "-c", code], capture_output=True, text=True)

    assert f"needs {package} for this: pip install" in result.stderr
