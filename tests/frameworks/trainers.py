"""Tiny Hugging Face Trainers, and a way to run them in a job that saves at every step."""

import contextlib
import dataclasses
import os
import random
from unittest import mock

import tokenizers
import torch
import transformers

import laststep.transformers
from laststep_common.protocol.messages import SOCKET_VARIABLE
from tests.frameworks.every_step import SavingJob, digest

TOKENS = {"vocab_size": 16, "bos_token_id": 0, "eos_token_id": 0}


def passages(count):
    generator = torch.Generator().manual_seed(count)
    rows = torch.randint(16, (count, 4), generator=generator)
    return [{"input_ids": row, "labels": row} for row in rows]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(passages(12))


class ShuffledStream(torch.utils.data.IterableDataset):
    """Draws from the generator that dropout uses, and from Python's."""

    def __iter__(self):
        rows = passages(10)
        random.shuffle(rows)
        while rows:
            yield rows.pop(torch.randint(len(rows), ()).item())


def gpt2(**changes):
    sizes = {"n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**TOKENS | sizes | changes))


def tokenizer():
    words = {str(number): number for number in range(16)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="0", mask_token="1"
    )


def by_length():
    """Returns the argument that groups samples by length, whose name depends on the release."""
    if hasattr(transformers.TrainingArguments, "train_sampling_strategy"):
        return {"train_sampling_strategy": "group_by_length"}
    return {"group_by_length": True}


def masking(**options):
    """Returns a function that makes the collator for masked language models."""
    collator = transformers.DataCollatorForLanguageModeling
    return lambda: collator(tokenizer(), mlm_probability=0.5, **options)


class Small(torch.nn.Module):
    """A language model that costs next to nothing. It notes the batches that it trains on."""

    _keys_to_ignore_on_save = None

    def __init__(self):
        super().__init__()
        self.body = torch.nn.Embedding(16, 4)
        self.dropout = torch.nn.Dropout(0.1)
        self.head = torch.nn.Linear(4, 16)

    def forward(self, input_ids, labels, attention_mask=None):
        if self.training:
            SEEN.append(input_ids.tolist())
        logits = self.head(self.dropout(self.body(input_ids)))
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss.nan_to_num(), "logits": logits}


SEEN = []


def build(
    output,
    data=None,
    patience=None,
    model=gpt2,
    collator=None,
    callbacks=(),
    kind=transformers.Trainer,
    optimizers=lambda model: (None, None),
    **options,
):
    """`data` may be a function, as `model`, `collator` and each of `callbacks` must be."""
    transformers.set_seed(0)
    SEEN.clear()
    defaults = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "logging_steps": 2,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
    }
    # The first evaluation stays the best, so that early stopping and the best model matter.
    scores = lambda _: {"score": -trainer.state.global_step}  # noqa: E731
    stopping = [transformers.EarlyStoppingCallback(patience)] if patience else []
    trainer = kind(
        built := model(),
        transformers.TrainingArguments(output, **defaults | options),
        data_collator=collator and collator(),
        train_dataset=data() if callable(data) else data or passages(10),
        eval_dataset=passages(2),
        compute_metrics=scores,
        callbacks=[*stopping, *(each() for each in callbacks)],
        optimizers=optimizers(built),
    )
    return trainer


def outcome(trainer):
    history = [
        {name: entry.get(name) for name in ("step", "loss", "eval_loss", "train_loss")}
        for entry in trainer.state.log_history
    ]
    return digest(trainer.model), trainer.state.global_step, history


@contextlib.contextmanager
def in_job(job):
    with (
        mock.patch.dict(os.environ, {SOCKET_VARIABLE: "unused"}),
        mock.patch("laststep.transformers._run.join", job.join),
    ):
        yield


class BackgroundJob(SavingJob):
    """Lets each save but the last go on in the background, though it waits for it."""

    weights = None

    def join(self, state, step=0):
        if self.weights:
            state.load_weights(self.weights)
        save = state.save
        state.save = lambda each: save(dataclasses.replace(each, blocking=self.done))
        return super().join(state, step)

    def advance(self):
        if not self.saves:
            self._state.prepare()
        return super().advance()


class Jobs:
    """Calling it trains in a new `SavingJob`, which it returns."""

    kind = BackgroundJob
    weights = None
    """The checkpoint for `initWeightsOnly`."""

    def __init__(self, folder, rank=0, world_size=1):
        self.folder, self._count, self._place = folder, 0, (rank, world_size)

    def __call__(self, trainer, resume=None, stop_at=None, **options):
        self._count += 1
        job = self.kind(self.folder / f"job-{self._count}", resume, stop_at, *self._place)
        job.weights = self.weights
        with in_job(job):
            laststep.transformers.attach(trainer)
            trainer.train(**options)
        return job

    def check_resumes(self, steps=None, result=outcome, **options):
        """Check that a job ends as a plain Trainer does, undisturbed and resumed at `steps`.

        Each resume after the first is from a checkpoint that the one before it has saved.
        """
        output = self.folder / "output"
        (plain := build(output, **options)).train()
        job = self(trainer := build(output, **options))
        assert result(trainer) == result(plain)
        for step in steps or range(1, plain.state.global_step):
            save = next(each for each in job.saves if each.step == step)
            job = self(trainer := build(output, **options), save)
            assert result(trainer) == result(plain), f"resumed at step {step}"
        return plain
