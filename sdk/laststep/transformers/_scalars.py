"""Saves and restores the numbers that a run changes in objects with no `state_dict`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class ScalarAttributes:
    """Saves and restores the numeric attributes of objects that have no `state_dict`.

    An example is a collator's masking rate. Only the attributes that the run has changed are saved,
    so the script's edits of the others take effect.
    """

    def __init__(self, owners: Mapping[str, Any], types: tuple[type, ...] = (int, float)) -> None:
        self._types = types
        self._built = {
            f"{path}/{name}": (vars(owner), name, value)
            for path, owner in owners.items()
            for name, value in getattr(owner, "__dict__", {}).items()
            if type(value) in types
        }

    def capture(self) -> dict[str, Any]:
        """Returns the numeric attributes that have changed since this object was created."""
        found = ((key, owner.get(name), built) for key, (owner, name, built) in self._built.items())
        return {key: now for key, now, built in found if type(now) in self._types and now != built}

    def restore(self, changed: Mapping[str, Any]) -> None:
        """Restores the numeric attributes from `changed`, an earlier result of `capture`.

        An attribute that `changed` lacks goes back to its initial value.
        """
        for key in self._built.keys() & (changed.keys() | self.capture().keys()):
            owner, name, built = self._built[key]
            owner[name] = changed.get(key, built)
