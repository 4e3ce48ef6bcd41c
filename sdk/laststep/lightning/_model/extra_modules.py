"""Saves the modules and optimizers that Lightning's checkpoint does not know about.

A callback may keep a moving average of the model and have no `state_dict`, a LightningModule may
hide one in a list, and a run may build its optimizers again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import pickle
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from laststep.torch._changes.object_graph import ObjectGraph
from laststep.torch._state.items import AttributesOf

AttributePath = tuple[str, str]
"""The name of one of the script's objects, and the name of one of its attributes."""


class ExtraModules:
    """Saves and restores the `nn.Module`s that are not submodules of the LightningModule.

    It looks for them in `objects` (the LightningModule, data module and callbacks), except in the
    attributes named in `ignore`. It also saves optimizers that were built after `on_train_start`.
    """

    def __init__(self, trainer: Any, objects: Mapping[str, Any], ignore: frozenset[str]) -> None:
        self._trainer, self._objects, self._ignore = trainer, objects, ignore
        self._found = types.SimpleNamespace(modules={}, optimizers=[])
        self._first_optimizers: list[Any] | None = None
        self._at_start_up: dict[AttributePath, Any] = {}
        self.item = AttributesOf(self._found, ignore)
        """The `State` item that saves the extra modules and optimizers, including their weights."""
        self.item.covered = dataclasses.replace(self.item.covered, weights=False)
        self._find(skip={})

    def after_start_up(self) -> None:
        """Records which modules and optimizers exist after `on_train_start`.

        Every attempt builds those by itself. Any that appear later were created during training.
        """
        self._first_optimizers = list(self._trainer.optimizers)
        self._at_start_up = self._held_modules()

    def describe(self) -> dict[AttributePath, torch.Tensor]:
        """Returns pickles of the `nn.Module`s that were created during training, for a checkpoint.

        They are saved whole because a resume has no object to load their weights into. It also
        searches again for the other modules outside the LightningModule, which `item` saves.
        """
        made = {}
        for place, module in self._made().items():
            with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
                torch.save(module, buffer := io.BytesIO())
                made[place] = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        self._find(skip=made)
        return made

    def restore(self, made: Mapping[AttributePath, torch.Tensor]) -> None:
        """Unpickles the modules in `made`, a result of `describe`, back into their attributes.

        It then searches for the other modules outside the LightningModule, which `item` loads.
        """
        for (item, name), content in made.items():
            if item in self._objects:
                file = io.BytesIO(content.numpy().tobytes())
                module = torch.load(file, self._to_own_device, weights_only=False)
                vars(self._objects[item])[name] = module
        self._find(skip=made)

    def _to_own_device(self, storage: Any, location: str) -> Any:
        """Moves an unpickled storage to this rank's device, unless it was on the CPU."""
        return (
            storage if location == "cpu" else storage.to(device=self._trainer.strategy.root_device)
        )

    def _held_modules(self) -> dict[AttributePath, nn.Module]:
        return {
            (item, name): value
            for item, owner in self._objects.items()
            for name, value in vars(owner).items()
            if isinstance(value, nn.Module) and name not in self._ignore
        }

    def _made(self) -> dict[AttributePath, nn.Module]:
        """Returns the `nn.Module`s that the script has put in attributes since `on_train_start`.

        A module that shares a parameter with the LightningModule is left out.
        """
        trained = set(map(id, self._trainer.lightning_module.parameters()))
        return {
            place: module
            for place, module in self._held_modules().items()
            if place not in self._at_start_up and trained.isdisjoint(map(id, module.parameters()))
        }

    def _find(self, skip: Mapping[AttributePath, Any]) -> None:
        """Updates the record of the modules and optimizers that Lightning's checkpoint lacks.

        It searches the attributes of the LightningModule, data module and callbacks. `skip` names
        the modules to leave out, because they are pickled whole.
        """
        held = self._held_modules()
        known = [self._trainer.lightning_module, *(held[each] for each in skip if each in held)]
        seen = {id(part) for module in known for part in module.modules()}
        others = {id(each) for each in self._objects.values()}
        modules = {}
        for item, root in self._objects.items():
            for path, owner in ObjectGraph(root, others, self._ignore).owners.items():
                if isinstance(owner, nn.Module) and id(owner) not in seen:
                    seen |= set(map(id, owner.modules()))
                    modules[f"{item}.{path}"] = owner
        self._found.modules = modules
        if (first := self._first_optimizers) is not None:
            self._found.optimizers = [
                each for each in self._trainer.optimizers if each not in first
            ]
