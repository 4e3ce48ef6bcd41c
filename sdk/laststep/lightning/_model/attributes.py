"""Saves what Lightning leaves out of the module, callbacks, data module and optimizers.

Their attributes are compared with those at `join`, so what the start-up hooks (`on_fit_start` and
`on_train_start`) assign counts as changed by the run, and is restored. That would overrule an edit
from which a hook derives a number, such as the total of steps. So after an edit, such a number
keeps the value that the hook has just given it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from laststep._resume_check import findings
from laststep.checkpoint import Checkpoint
from laststep.lightning._builtins import builtin_callbacks, defined_by_lightning
from laststep.lightning._model.extra_modules import ExtraModules
from laststep.torch import State
from laststep.torch._changes.edits import is_typed_by_user
from laststep.torch._state.items import AttributesOf
from laststep.torch._trainers.made_objects import MadeObjects

_LIGHTNING_ATTRIBUTES = frozenset(
    {
        *("_trainer", "trainer", "_device", "_dtype", "_device_mesh", "_compiler_ctx", "log"),
        *("log_dict", "_current_fx_name", "_metric_attributes", "_hparams_initial"),
        *("_average_model", "_last_time_checked", "_fs", "dirpath"),  # of Lightning's callbacks
        *("_forward_cache", "_computed"),  # caches of torchmetrics
    }
)
_RESTORED_BY_THEMSELVES = ("ProgressBar", "Timer", "StochasticWeightAveraging")
Scalars = dict[tuple[str, str], Any]
"""The values of number and string attributes, by their object's name and their own name."""


def state_of(trainer: Any, **items: Any) -> State:
    """Returns a `laststep.torch.State` of `items` that knows the Trainer's data-parallel ranks."""
    if (ranks := data_parallel(trainer)) is not None:
        items["data_parallel"] = ranks
    return State(**items)


def data_parallel(trainer: Any) -> Any:
    """Returns the mesh of the ranks that take different samples, or `None` if all of them do."""
    mesh = getattr(trainer.strategy, "_device_mesh", None)
    return None if mesh is None else mesh["data_parallel"]


class Attributes:
    """Saves and restores the attributes that a fit changes in the module, callbacks and the like.

    Create it before a checkpoint is loaded.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._progress = trainer, dict[str, Any]()
        self._objects = _objects_of(trainer)
        self._extras = ExtraModules(trainer, self._objects, _LIGHTNING_ATTRIBUTES)
        self._items = {
            name: AttributesOf(o, _LIGHTNING_ATTRIBUTES) for name, o in self._objects.items()
        }
        self._items["extras"] = self._extras.item
        others = [*self._objects.values(), *trainer.lightning_module.modules()]
        for name, item in self._items.items():
            item.on_join(name, others)
        self._as_built = self._before_start_up = self._scalars()
        self._from_start_up: Scalars = {}

    def before_start_up(self) -> None:
        """Records the scalar attributes after Lightning's own load, and before `on_fit_start`."""
        self._before_start_up = self._scalars()

    def note_optimizers(self) -> None:
        """Records the optimizers' and schedulers' attributes, to detect later changes in them."""
        trainer = self._trainer
        later = {f"optimizer {n}": each for n, each in enumerate(trainer.optimizers)}
        later |= {f"scheduler {n}": c.scheduler for n, c in enumerate(trainer.lr_scheduler_configs)}
        others = [*later.values(), *self._objects.values(), *trainer.lightning_module.modules()]
        for name, value in later.items():
            self._items[name] = item = AttributesOf(value, _LIGHTNING_ATTRIBUTES)
            item.on_join(name, others)

    def after_start_up(self, hook_states: Mapping[str, Any]) -> None:
        """Builds the `State` that saves the attributes, once `on_train_start` has run.

        `hook_states` has the state objects of DDP's communication hooks, which are saved too.
        """
        items = self._items | {name: AttributesOf(each) for name, each in hook_states.items()}
        self._state = state_of(self._trainer, progress=self._progress, **items)
        self._state.on_join()
        self._extras.after_start_up()
        self.made = MadeObjects(self._objects, self._shared, _LIGHTNING_ATTRIBUTES)
        self._from_start_up = dict(self._scalars().items() - self._before_start_up.items())

    def _shared(self) -> dict[str, Any]:
        """Returns the objects that a pickled attribute may refer to, and that must not be
        copied.
        """
        trainer = self._trainer
        optimizers = {f"optimizer {n}": each for n, each in enumerate(trainer.optimizers)}
        return {"trainer": trainer, "module": trainer.lightning_module, **optimizers}

    def check_first_step(self) -> None:
        """Reports saved attributes that the attempt's first step should have made again, but has
        not.
        """
        self._state.check_first_step()

    def save(self, checkpoint: Checkpoint, progress: Mapping[str, Any]) -> Future[None]:
        """Writes this rank's attributes into the checkpoint, together with `progress`."""
        now = self._scalars()
        scalars = {
            "built": self._as_built,
            "changed": dict(now.items() - self._as_built.items()),
            "from start-up": dict(now.items() & self._from_start_up.items()),
        }
        modules = self._extras.describe()
        self._progress.update(progress, scalars=scalars, made=modules)
        self._progress["objects"] = self.made.describe(skip=modules)
        try:
            return self._state.save(checkpoint)
        finally:
            self._progress.clear()

    def load_scalars(self, saved: Mapping[str, Any]) -> None:
        """Restores only the numbers and strings that the run has changed, ahead of `load`."""
        self._assign(saved["scalars"]["changed"])

    def load(
        self, checkpoint: Checkpoint, saved: Mapping[str, Any], is_edited: bool, may_unpickle: bool
    ) -> None:
        """Restores the attributes. `is_edited` says that the Trainer's arguments have changed."""
        if "scalars" not in saved:
            return
        self.made.restore(saved["objects"] if may_unpickle else {})
        self._extras.restore(saved["made"] if may_unpickle else {})
        self._state.load(checkpoint)
        self._progress.clear()
        built = saved["scalars"]["built"]
        is_edited |= any(
            built.get(key, value) != value and is_typed_by_user(value)
            for key, value in self._as_built.items()
        )
        moved = saved["scalars"]["changed"].keys() - saved["scalars"]["from start-up"].keys()
        restored = self._scalars()
        for (item, name), now in self._from_start_up.items() if is_edited else ():
            if (item, name) not in moved and (before := restored.get((item, name))) != now:
                self._assign({(item, name): now})
                findings.note_edit(item, f"the script now sets {name} to {now}, not {before}")

    def _scalars(self) -> Scalars:
        found = {name: vars(each) for name, each in self._objects.items()}
        found |= {
            f"{name}.hparams": hparams
            for name, each in self._objects.items()
            if isinstance(hparams := vars(each).get("_hparams"), dict)
        }
        return {
            (item, name): value
            for item, attributes in found.items()
            for name, value in attributes.items()
            if type(value) in (bool, int, float, str) and name not in _LIGHTNING_ATTRIBUTES
            if value == value  # NaN would differ every time
        }

    def _assign(self, scalars: Scalars) -> None:
        for (item, name), value in scalars.items():
            owner = self._objects.get(item.removesuffix(".hparams"))
            if owner is not None:
                (owner.hparams if item.endswith(".hparams") else vars(owner))[name] = value


def _objects_of(trainer: Any) -> dict[str, Any]:
    """Returns the module, data module and script's callbacks, named alike in every attempt."""
    objects = {"module": trainer.lightning_module}
    if trainer.datamodule is not None:
        objects["datamodule"] = trainer.datamodule
    left_out = [
        each for name in _RESTORED_BY_THEMSELVES for each in builtin_callbacks(trainer, name)
    ]
    counts: Counter[str] = Counter()
    for callback in trainer.callbacks:
        kind = type(callback)
        if (
            defined_by_lightning(kind)
            or kind.__module__.startswith("laststep.")
            or callback in left_out
        ):
            continue
        counts[kind.__name__] += 1
        objects[f"{kind.__name__} {counts[kind.__name__]}"] = callback
    return objects
