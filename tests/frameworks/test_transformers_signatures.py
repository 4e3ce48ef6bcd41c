"""The checkpoint to resume reaches a subclass's `train`, whatever its parameters are."""

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    "train",
    [
        lambda **kwargs: kwargs["resume_from_checkpoint"],
        lambda resume_from_checkpoint=None: resume_from_checkpoint,
        lambda folder=None, trial=None, **kwargs: folder,
        lambda *args, **kwargs: args[0],
    ],
    ids=["keywords", "no trial", "renamed", "anything"],
)
def test_the_source_is_passed_as_train_takes_it(train):
    from laststep.transformers import _call_train

    assert _call_train(train, "step-5", None) == "step-5"
