"""Reported metrics that are not finite, and what they say of a save by the script's own state."""

import math
import sys

import pytest

from laststep import Checkpoint
from laststep._saving import reported_loss
from laststep._telemetry.metrics import Metrics


class OnDevice:
    def __init__(self, value):
        self._value = value

    def __float__(self):
        return self._value


@pytest.fixture
def marks(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch.optim", raising=False)  # other tests' optimizers

    def after(*values, name="loss"):
        metrics, checkpoint = Metrics(), Checkpoint(tmp_path, "", 1, "manual")
        for value in values:
            metrics.update({name: value})
        reported_loss.check(object(), metrics, checkpoint)
        return checkpoint.not_finite

    return after


def test_a_metric_is_either_a_number_or_named_as_not_finite():
    metrics = Metrics()
    metrics.update({"loss": 1.0, "norm": math.inf, "reward": -math.inf})
    metrics.update({"loss": math.nan, "norm": 2})
    assert metrics.latest() == {"norm": 2}
    assert metrics.not_finite() == {"loss": "nan", "reward": "-inf"}


def test_a_last_training_loss_of_nan_marks_the_save(marks):
    assert marks(1.0, math.nan) == marks(OnDevice(math.nan)) == ["the reported loss"]
    assert marks(math.nan, name="Loss/train") == ["the reported Loss/train"]


def test_no_other_reported_metric_marks_the_save(marks):
    assert marks(math.nan, 1.0) == marks(math.inf) == marks() == []
    assert marks(math.nan, name="val_loss") == marks(math.nan, name="loss_scale") == []


def test_with_a_loss_scaler_only_two_nan_losses_in_a_row_mark_the_save(marks):
    scaler = type("DynamicScale", (), {})()
    assert marks(1.0, math.nan) == []
    assert marks(math.nan, math.nan) == ["the reported loss"]
    scaler.__class__.__name__ = "Gone"  # whenever it is collected
