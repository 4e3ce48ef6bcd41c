"""Recognises the training loss among the metrics that a script reports."""

import re


def is_training_loss(name: str) -> bool:
    """Returns whether `name` is one such as `loss`, `train_loss` or `Loss/train`."""
    return set(re.findall(r"[a-z0-9]+", name.lower())) - {"train", "training", "total"} == {"loss"}
