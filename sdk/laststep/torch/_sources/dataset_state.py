"""Saves and undoes what reading does to a dataset's random state and other attributes."""

from __future__ import annotations

import contextlib
import copy
import io
import os
import random
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset

from laststep.torch._sources.checksums import CODE_TYPES, sample_checksum
from laststep.torch._sources.held_generators import HeldGenerators

Path = tuple[Any, ...]
"""The keys that lead from a dataset to a value inside it."""
_MAX_OBJECTS = 2000
_MAX_ELEMENTS = 100_000
_MAX_FOLLOWED = 256
_SHARED_PACKAGES = frozenset(
    ["asyncio", "concurrent", "fsspec", "laststep", "logging", "multiprocessing", "queue"]
) | {"threading", "tqdm", "huggingface_hub"}
_MISSING = object()


class Snapshot:
    """A copy of the attributes and random states of an object, and of the objects inside it."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._copies = [(path, each, copy.copy(each)) for path, each in _containers(root)]
        self._generators = HeldGenerators({"root": root}, with_globals=False)
        self._states = self._generators.capture()
        self._saved = _own_state(root)

    def undo(self) -> Callable[[], None]:
        """Returns a function that reverts what has changed between the snapshot and this call.

        Nothing is reverted until that function is called. Attributes that change only in the
        meantime keep their new values.
        """
        changes = [(now, old, _changed_keys(now, old)) for _, now, old in self._copies]
        drawn = self._generators.capture()

        def take_back() -> None:
            for now, old, keys in changes:
                _put_back(now, old, keys)
            states = self._states
            self._generators.restore(
                {at: states[at] for at in states if states[at] != drawn.get(at)}
            )
            # Its position may be where attributes do not reach, as in an extension module.
            if self._saved is not None and sample_checksum(
                _own_state(self._root)
            ) != sample_checksum(self._saved):
                self._root.load_state_dict(copy.deepcopy(self._saved))

        return take_back

    def changed_values(self) -> set[Path]:
        """Returns the paths of the attributes and lists that have changed since the snapshot.

        A path is the keys that lead to a value from the object that was copied. An attribute whose
        type has changed is left out.
        """
        found = set()
        for path, now, old in self._copies:
            for key in _changed_keys(now, old):
                if not isinstance(now, dict):
                    found.add(path)
                elif type(key) in (str, int) and type(old.get(key)) is type(now.get(key)):
                    found.add((*path, key))
        return found


@contextlib.contextmanager
def undone(root: Any) -> Iterator[None]:
    """Runs a block, and afterwards reverts what the block has done to `root`."""
    snapshot = Snapshot(root)
    try:
        yield
    finally:
        snapshot.undo()()


def capture(root: Any, paths: Iterable[Path]) -> dict[str, Any]:
    """Returns the state of a dataset, `root`: its random number generators and chosen attributes.

    Each of `paths` is the keys that lead to one attribute. Only numbers and simple lists are kept.
    """
    values = [(path, _follow(root, path)) for path in sorted(paths, key=repr)]
    return {
        "generators": HeldGenerators({"root": root}, with_globals=False).capture(),
        "values": [(path, copy.copy(value)) for path, value in values if _is_plain(value)],
    }


def restore(root: Any, saved: Mapping[str, Any]) -> None:
    """Restores the random states and attributes of a dataset, `root`, as `capture` saved them."""
    HeldGenerators({"root": root}, with_globals=False).restore(saved["generators"], create=False)
    for path, value in saved["values"]:
        owner, now = _container(_follow(root, path[:-1])), _follow(root, path)
        if type(now) is list and type(value) is list:
            now[:] = value
        elif type(now) is type(value) and isinstance(owner, dict):
            owner[path[-1]] = value


def open_iterators(root: Any) -> list[Any]:
    """Returns the built-in iterators and the file objects that the dataset `root` holds.

    A `Snapshot` cannot rewind these, so a trial read of the dataset would use them up.
    """
    elements = (one for _, each in _containers(root) for _, one in _entries(each))
    is_builtin = ("builtins", "itertools", "_io", "_csv")
    return [
        each
        for each in elements
        if isinstance(each, io.IOBase)
        or (hasattr(type(each), "__next__") and type(each).__module__ in is_builtin)
    ]


@contextlib.contextmanager
def file_offsets_kept(root: Any) -> Iterator[None]:
    """Runs a block, and afterwards restores the offsets of the open files in `root`."""
    # A forked process that reads those files moves their offsets in this process too.
    offsets = {}
    for each in open_iterators(root):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            if each.readable() and stat.S_ISREG(os.fstat(number := each.fileno()).st_mode):
                offsets[number] = os.lseek(number, 0, os.SEEK_CUR)
    try:
        yield
    finally:
        for number, offset in offsets.items():
            os.lseek(number, offset, os.SEEK_SET)


def shuffles_without_a_seed(root: Any) -> bool:
    """Returns whether `root` holds a Hugging Face stream that the operating system has seeded.

    Such a stream has shuffled its shards when it was built, so its generator cannot restore that.
    """
    seeds = (
        getattr(each.bit_generator, "seed_seq", None) for each in hugging_face_generators(root)
    )
    entropies = (getattr(each, "entropy", None) for each in seeds)
    return any(isinstance(each, int) and each >= 2**64 for each in entropies)


def hugging_face_generators(root: Any) -> list[Any]:
    """Returns the NumPy generators with which the Hugging Face streams in `root` shuffle."""
    elements = (one for _, each in _containers(root) for _, one in _entries(each))
    found = (_container(each).get("generator") for each in elements if is_hugging_face(each))
    return [each for each in found if hasattr(each, "bit_generator")]


def stream_parts(stream: Any, path: str = "", depth: int = 8) -> dict[str, Any]:
    """Returns a stream, the streams inside it and its stages that count epochs, each by its path.

    The stream itself has the empty path. WebDataset's `detshuffle` is an example of such a stage.
    """
    found = {path: stream}
    for name, value in getattr(stream, "__dict__", {}).items() if depth else ():
        is_list = type(value) in (list, tuple) and len(value) <= _MAX_FOLLOWED
        for at, each in enumerate(value if is_list else [value]):
            attributes = getattr(each, "__dict__", {})
            is_part = isinstance(each, IterableDataset) or type(attributes.get("epoch")) is int
            if is_part and type(attributes) is dict and each is not stream:
                found |= stream_parts(each, f"{path}/{name}/{at}", depth - 1)
    return found


def is_hugging_face(value: Any) -> bool:
    """Returns whether `value` is part of a stream of the `datasets` library."""
    return type(value).__module__ == "datasets.iterable_dataset"


def has_state(value: Any) -> bool:
    """Returns whether `value` follows the convention of `state_dict` and `load_state_dict`."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _own_state(root: Any) -> Any:
    """Returns a deep copy of `root.state_dict()`, or `None` if that method is missing or fails."""
    try:
        return copy.deepcopy(root.state_dict()) if has_state(root) else None
    except Exception:  # some have a state only once they are being read
        return None


def _container(value: Any) -> Any:
    """Returns `value` itself if it is a dict, list, set or deque, and otherwise its `__dict__`.

    The result is `None` for what a snapshot does not look into, such as a tensor, a function, a
    logger or a very large container.
    """
    if isinstance(value, dict | list | set | deque):
        return value if len(value) <= _MAX_ELEMENTS else None
    if isinstance(value, (*CODE_TYPES, torch.Tensor, torch.nn.Module, random.Random)):
        return None
    attributes = getattr(value, "__dict__", None)
    is_shared = type(value).__module__.partition(".")[0] in _SHARED_PACKAGES
    return attributes if type(attributes) is dict and not is_shared else None


def _entries(container: Any) -> list[tuple[Any, Any]]:
    """Returns the key-value pairs of a dict, or the index-value pairs of a list or deque.

    The list is empty for a set, and for a container that is too large to search.
    """
    if len(container) > _MAX_FOLLOWED or isinstance(container, set):
        return []
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _containers(root: Any) -> Iterator[tuple[Path, Any]]:
    """Yields each container that can be reached from `root`, with its path, up to a limit."""
    seen: set[int] = set()
    waiting: deque[tuple[Path, Any]] = deque([((), root)])
    while waiting and len(seen) < _MAX_OBJECTS:
        path, value = waiting.popleft()
        container = _container(value)
        if container is not None and id(container) not in seen:
            seen.add(id(container))
            yield path, container
            waiting.extend(((*path, key), element) for key, element in _entries(container))


def _follow(root: Any, path: Iterable[Any]) -> Any:
    """Returns the value at `path` inside `root`, or `None` if there is none."""
    for key in path:
        root = dict(_entries(_container(root) or ())).get(key)
    return root


def _is_plain(value: Any) -> bool:
    """Returns whether `value` is a number, or a list of numbers, strings and paths."""
    if type(value) is list:
        return all(
            type(each) in (int, float, str) or isinstance(each, os.PathLike) for each in value
        )
    return type(value) in (int, float)


def _changed_keys(now: Any, old: Any) -> list[Any]:
    """Returns the keys under which the dict `now` differs from its earlier copy `old`.

    For a list, set or deque, the result is `[None]` if anything has changed, and otherwise empty.
    """
    if isinstance(now, dict):
        return [key for key in {*now, *old} if now.get(key, _MISSING) is not old.get(key, _MISSING)]
    same = len(now) == len(old) and all(a is b for a, b in zip(now, old, strict=True))
    return [] if same else [None]


def _put_back(now: Any, old: Any, keys: list[Any]) -> None:
    """Reverts the container `now` to its earlier copy `old`, given a result of `_changed_keys`.

    In a dict, only the entries under `keys` are reverted. Any other container is refilled whole.
    """
    for key in keys:
        if not isinstance(now, dict):
            now.clear()
            (now.update if isinstance(now, set) else now.extend)(old)
        elif key in old:
            now[key] = old[key]
        else:
            now.pop(key, None)
