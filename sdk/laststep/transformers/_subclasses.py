"""Finds what a script's subclass of the Trainer overrides or adds.

A resume restores the attributes that a subclass adds, but must leave the Trainer's own alone. The
Trainer declares its attributes nowhere, and creates many only during `train()`, so their names are
read from the bytecode of its methods.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import types
from typing import Any

from laststep._adapters import packages, trainers

_transformers = packages.require("transformers")

_OVERRIDDEN_BY_TRL = ("_save_checkpoint", "_load_optimizer_and_scheduler")
"""The methods in which TRL adds a model card, and small files that the main process writes."""


def is_trls(trainer: Any, name: str) -> bool:
    """Returns whether only TRL overrides the Trainer's method `name`, and in a harmless way."""
    owners = [kind for kind in type(trainer).__mro__ if name in vars(kind)]
    sources = {trainers.package_of(kind) for kind in owners} - {"transformers"}
    return name in _OVERRIDDEN_BY_TRL and sources == {"trl"}


def overrides(trainer: Any, name: str) -> bool:
    """Returns whether the trainer's class overrides the Trainer's method `name`."""
    return getattr(type(trainer), name) is not getattr(_transformers.Trainer, name)


class AddedAttributes:
    """Copies the attributes that a script has added to an object to and from `namespace`.

    An added attribute is one of `owner` that the class `base`, such as `Trainer`, never sets. A
    checkpoint saves the namespace, and so leaves the Trainer's own attributes alone.
    """

    def __init__(self, owner: Any, base: type) -> None:
        self._owner, self._known = owner, _names_used_by(base)
        self.namespace = types.SimpleNamespace()
        self.read()

    def read(self) -> None:
        """Copies the attributes that the script has added to the object into `namespace`."""
        found = vars(self._owner).items()
        vars(self.namespace).clear()
        vars(self.namespace).update((key, each) for key, each in found if key not in self._known)

    def write(self) -> None:
        """Copies the attributes in `namespace` back to the object, after a checkpoint has loaded.

        It deletes any attribute that the script has added to the object and `namespace` lacks.
        """
        for name in vars(self._owner).keys() - self._known - vars(self.namespace).keys():
            delattr(self._owner, name)
        vars(self._owner).update(vars(self.namespace))


@functools.cache
def _names_used_by(kind: type) -> frozenset[str]:
    """Returns the names that a class defines, and the attributes that its methods assign to."""
    functions = [inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each)]
    code = (each for function in functions for each in dis.get_instructions(function))
    assigned = {
        store.argval
        for load, store in itertools.pairwise(code)
        # Since Python 3.13, one instruction may load two variables.
        if store.opname == "STORE_ATTR" and load.argrepr.rpartition(" ")[2] == "self"
    }
    return frozenset({*dir(kind), *assigned})
