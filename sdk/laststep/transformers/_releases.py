"""Reaches the parts of the Trainer's loop that have no callback, in each supported release.

Those are the place where a resumed run starts, the loader that an epoch iterates over, and the loss
since the last log. From Transformers 5.3 on there is a method or an attribute for each. Before
that, the loop is one long method, which keeps them in local variables.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from laststep._adapters import packages, trainers
from laststep.errors import UsageError

_transformers = packages.require("transformers")

IS_RELEASE_4 = _transformers.__version__.startswith("4.")
Method = Callable[..., Any]
Start = tuple[int, int]
"""The epoch in which training starts, and how many of that epoch's batches are done."""


class Guide(Protocol):
    """Tells the Trainer's loop where to start and what to iterate over."""

    def find_start(self, guess: Start) -> Start:
        """Returns where training starts, once the `TrainerState` is loaded.

        `guess` is the Trainer's own answer.
        """

    def tracked(self, loader: Any) -> Any:
        """Returns what an epoch iterates over in place of the training `loader`."""

    def start_time(self) -> float:
        """Returns the time at which the run would have begun, had it never been interrupted."""


def loop_of(trainer: Any, guide: Guide) -> OneMethodLoop | DividedLoop:
    """Returns the access to the Trainer's loop that suits the installed release."""
    is_divided = hasattr(_transformers.Trainer, "_run_epoch")
    return (DividedLoop if is_divided else OneMethodLoop)(trainer, guide)


class DividedLoop:
    """Makes the loop of Transformers 5.3 and later follow a `Guide`."""

    def __init__(self, trainer: Any, guide: Guide) -> None:
        self._trainer, self._guide = trainer, guide

    def wrap(self, patches: trainers.Patches) -> None:
        """Wraps the methods into which the Trainer's loop is divided."""
        patches.wrap(self._trainer, "_init_training_state", self._init_state)
        patches.wrap(self._trainer, "_run_epoch", self._run_epoch)
        patches.wrap(self._trainer, "_finalize_training", self._finalize)
        if trainers.in_job():
            patches.wrap(self._trainer, "get_train_dataloader", self._make_loader)

    def unlogged_loss(self) -> Any:
        """Returns the tensor in which the Trainer adds up the loss since its last log."""
        return self._trainer._tr_loss

    def _make_loader(self, method: Method) -> Any:
        _use_scripts_batch_size(self._trainer)
        return method()

    def _init_state(self, method: Method, *args: Any, **kwargs: Any) -> Start:
        return self._guide.find_start(method(*args, **kwargs))

    def _run_epoch(self, method: Method, *, train_dataloader: Any, **options: Any) -> None:
        tracked = self._guide.tracked(train_dataloader)
        with trainers.Patches() as patches:
            if tracked is not train_dataloader:
                _skip_nothing_of(tracked, self._trainer, patches)
            method(train_dataloader=tracked, **options)

    def _finalize(self, method: Method, trial: Any, samples: int, _start: float) -> Any:
        return method(trial, samples, self._guide.start_time())


class OneMethodLoop:
    """Makes the loop of Transformers 4.57 to 5.2 follow a `Guide`."""

    def __init__(self, trainer: Any, guide: Guide) -> None:
        self._trainer, self._guide = trainer, guide
        self._start: Start | None = None
        self._loader: _Loader | None = None

    def wrap(self, patches: trainers.Patches) -> None:
        """Wraps the methods that the Trainer's loop calls. Call it after all other wrapping."""
        trainer, self._patches = self._trainer, patches
        patches.wrap(trainer, "set_initial_training_values", self._measure)
        patches.wrap(trainer.callback_handler, "on_train_begin", self._begin_training)
        if trainers.in_job():
            patches.wrap(trainer, "get_train_dataloader", self._make_loader)

    def unlogged_loss(self) -> Any:
        """Returns the tensor in which the Trainer adds up the loss since its last log."""
        frame, found = inspect.currentframe(), None
        while frame := frame and frame.f_back:
            # The outermost, since the methods that the loop calls get the tensor under this name.
            if "tr_loss" in frame.f_code.co_varnames:
                found = frame.f_locals.get("tr_loss", found)
        if found is None:
            raise UsageError(
                "this Trainer has replaced the training loop of Transformers, so laststep cannot "
                "follow it: remove the override of _inner_training_loop"
            )
        return found

    def _make_loader(self, method: Method) -> Any:
        _use_scripts_batch_size(self._trainer)
        return _Loader(method())

    def _measure(self, method: Method, args: Any, loader: Any, *rest: Any) -> tuple[Any, ...]:
        self._start, self._loader = None, loader if isinstance(loader, _Loader) else None
        plain = loader if self._loader is None else self._loader.target
        epochs, steps, *others = method(args, plain, *rest)
        accumulation = args.gradient_accumulation_steps

        def divide(step: int) -> tuple[int, int]:
            if self._start is None:
                done = 0 if args.ignore_data_skip else step % steps * accumulation
                self._start = self._guide.find_start((step // steps, done))
            return self._start[0], self._start[1] // accumulation

        length = _EpochLength(steps)
        length.divide = divide
        return epochs, length, *others

    def _begin_training(self, method: Method, *args: Any) -> Any:
        if self._start is None:  # a new run divides nothing
            self._start = self._guide.find_start((0, 0))
        if self._loader is not None:
            self._trainer.callback_handler.train_dataloader = self._loader.target
            self._loader.target = self._guide.tracked(self._loader.target)
            _skip_nothing_of(self._loader, self._trainer, self._patches)
        return method(*args)


class _EpochLength(int):
    """The steps in an epoch, which decide the quotient and remainder of a division by them.

    The loop in one method uses this number only to divide the resumed step into an epoch and a
    place in it.
    """

    divide: Callable[[int], tuple[int, int]]

    def __rfloordiv__(self, step: int) -> int:
        return self.divide(step)[0]

    def __rmod__(self, step: int) -> int:
        return self.divide(step)[1]


class _Loader:
    """A proxy for the training DataLoader, whose `target` can change while the loop holds it."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("target"), name)

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self.target)
        return batches

    def __len__(self) -> int:
        return len(self.target)


def _use_scripts_batch_size(trainer: Any) -> None:
    """Undoes the choice of older releases to take the batch size of the checkpoint."""
    if not trainer.args.auto_find_batch_size:
        trainer._train_batch_size = trainer.args.train_batch_size


def _skip_nothing_of(tracked: Any, trainer: Any, patches: trainers.Patches) -> None:
    """Keeps the Trainer from skipping batches of a loader that resumes by itself."""

    def skip(method: Method, loader: Any, batches: int) -> Any:
        return loader if loader is tracked else method(loader, batches)

    if hasattr(_transformers.Trainer, "get_resumed_dataloader"):
        patches.wrap(trainer, "get_resumed_dataloader", skip)
    else:
        patches.wrap(sys.modules["transformers.trainer"], "skip_first_batches", skip)
