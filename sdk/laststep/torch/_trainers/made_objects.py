"""Saves the objects that a trainer's hooks and steps create, which a resume would not create.

Examples are a moving average that begins at some step, a meter for each epoch, and a subset of the
data. Each is pickled. What it shares with the rest of the run is stored as a reference.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import pickle
import types
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torch.utils.hooks import RemovableHandle

from laststep._resume_check import findings
from laststep.errors import UsageError
from laststep.torch._changes.object_graph import is_data, is_script_module

Place = tuple[str, str]
"""The names of one of the script's objects and of its attribute."""
_ITERATORS = (_BaseDataLoaderIter, types.GeneratorType, itertools.cycle)
_VALUE_MODULES = ("datetime", "decimal", "fractions", "random", "numpy.", "torch.distributions.")
_MAX_BYTES = 256 << 20
"""The largest pickle of anything but a module. A larger object is most likely input data."""


class MadeObjects:
    """Saves the objects that training creates and stores in attributes, such as a moving average.

    `owners` has, by name, the objects whose attributes are watched, such as the callbacks. `shared`
    returns, by name, the objects that are saved by other means, such as the model. Build this once
    the trainer's start-up hooks have run, since a resume creates their objects again.
    """

    def __init__(
        self,
        owners: Mapping[str, Any],
        shared: Callable[[], Mapping[str, Any]],
        ignore: frozenset[str] = frozenset(),
    ) -> None:
        self._owners, self._shared, self._ignore = owners, shared, ignore
        self._at_start_up = self._attributes()

    def describe(self, skip: Container[Place] = ()) -> dict[Place, torch.Tensor]:
        """Pickles the objects that training has stored in attributes since the start-up hooks ran.

        The keys of the result, and the entries of `skip`, are pairs of an owner's name and an
        attribute's name. Objects that cannot safely be pickled are left out.
        """
        made = {at: each for at, each in self._made().items() if _is_kept(each) and at not in skip}
        references = self._references() if made else {}
        pickles = {place: _pickled(value, references) for place, value in made.items()}
        return {place: content for place, content in pickles.items() if content is not None}

    def restore(self, saved: Mapping[Place, torch.Tensor]) -> None:
        """Unpickles the objects that training had created, and puts each back into its attribute.

        `saved` is an earlier result of `describe`.
        """
        references = self._references() if saved else {}
        for (owner, name), content in saved.items():
            if owner in self._owners:
                unpickler = pickle.Unpickler(io.BytesIO(content.numpy().tobytes()))
                unpickler.persistent_load = references.__getitem__  # type: ignore[method-assign]
                # The script may no longer have its class. The resume reports what is then missing.
                with contextlib.suppress(KeyError, AttributeError, ImportError):
                    vars(self._owners[owner])[name] = unpickler.load()

    def check_iterators(self, resumed_at: int | None) -> None:
        """Raises `UsageError` if a callback or another watched object holds an iterator.

        A checkpoint cannot hold an iterator's position. If the run has already been resumed, at
        step `resumed_at`, a difference is reported instead.
        """
        for (owner, name), value in self._attributes().items():
            if isinstance(value, _ITERATORS):
                message = (
                    f"{name} is an iterator, whose position a checkpoint cannot hold. Give its "
                    "data to the Trainer with the other training data, or choose it by the step"
                )
                if resumed_at is None:
                    raise UsageError(f"{owner}.{message}")
                findings.note_difference(owner, resumed_at, message)

    def require_restorable(self, hook: str, remedy: str) -> None:
        """Raises `UsageError` if a trainer's hook has added an attribute that cannot be saved.

        A resume in mid-epoch skips that hook, so the attribute would be missing. The hook's name,
        `hook`, and the advice in `remedy` go into the error message.
        """
        shared = set(map(id, self._references().values()))
        kept = self.describe()
        for place, value in self._made().items():
            is_new = place not in self._at_start_up and place not in kept
            if is_new and id(value) not in shared and not isinstance(value, nn.Module):
                raise UsageError(
                    f"{hook} has set {'.'.join(place)} to a {type(value).__name__}, which a "
                    f"checkpoint cannot hold, so a resume within the epoch would lack it: {remedy}"
                )

    def _attributes(self) -> dict[Place, Any]:
        """Returns the attributes of the callbacks and other watched objects that hold an object.

        Plain data, dicts, lists and tuples do not count as objects here.
        """
        return {
            (owner, name): value
            for owner, each in self._owners.items()
            for name, value in getattr(each, "__dict__", {}).items()
            if name not in self._ignore and _is_object(value)
        }

    def _made(self) -> dict[Place, Any]:
        """Returns the attributes that training has set to a new object since the start-up hooks."""
        now = self._attributes()
        return {
            place: now[place] for place in now if now[place] is not self._at_start_up.get(place)
        }

    def _references(self) -> dict[str, Any]:
        """Returns, by name, the objects that a resumed run already has, such as the model.

        A pickle stores only the name of such an object, so that loading it does not make a copy.
        """
        found = {".".join(place): value for place, value in self._at_start_up.items()}
        found |= self._owners
        for name, value in self._shared().items():
            found[name] = value
            if isinstance(value, nn.Module):
                parts = (value.named_modules(), value.named_parameters(), value.named_buffers())
                found |= {f"{name}/{path}": each for path, each in itertools.chain(*parts)}
        return found


def _is_object(value: Any) -> bool:
    """Returns whether `value` is neither plain data nor a container."""
    return not (isinstance(value, dict | list | tuple) or is_data(value))


def _is_kept(value: Any) -> bool:
    """Returns whether `value` is of a class that is safe to save as a pickle.

    Those are the script's own classes, `nn.Module`s, datasets and simple values such as dates.
    """
    # Other libraries' objects may stand for files or processes.
    module = str(type(value).__module__)
    is_known = isinstance(value, nn.Module | Dataset) or module.startswith(_VALUE_MODULES)
    return is_known or is_script_module(module)


def _pickled(value: Any, references: Mapping[str, Any]) -> torch.Tensor | None:
    """Returns a pickle of `value` as a tensor of bytes, or `None` if it cannot be pickled."""
    names = {id(each): name for name, each in references.items() if each is not None}

    def reference_to(part: Any) -> str | None:
        if isinstance(part, RemovableHandle):
            raise pickle.PicklingError("a copy would not register its hook again")
        if buffer.tell() > _MAX_BYTES and not isinstance(value, nn.Module):
            raise pickle.PicklingError("it is too large")
        return names.get(id(part))

    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.persistent_id = reference_to  # type: ignore[method-assign]
    with contextlib.suppress(Exception):  # an object's `__reduce__` may raise anything
        pickler.dump(value)
        return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
    return None
