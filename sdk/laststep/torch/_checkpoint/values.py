"""Converts Python values to JSON and back, keeping their types and using no pickle.

A value that JSON lacks becomes an object with one key that starts with `$`. Only the types named in
this module are ever built from a checkpoint.
"""

from __future__ import annotations

import base64
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch

from laststep.torch._checkpoint import subclasses
from laststep.torch._checkpoint.collector import Collector, Scope
from laststep.torch._checkpoint.restorer import Restorer
from laststep.torch._checkpoint.wrappers import is_wrapper, local_shard
from laststep_common.formats.tensor_files import is_subclass

_INLINE_BYTES = 4096
_SEQUENCES: dict[str, Any] = {
    "$size": torch.Size,
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
}
_MAPPINGS: dict[str, Any] = {"$counter": Counter, "$ordered": OrderedDict, "$dict": dict}

Template = tuple[dict[str, Any], Any]
"""A saved tensor's reference, and the live value whose device and mesh it gets in a load."""


class NotSaved:
    """A placeholder for a value that the script builds again, such as a function in a scheduler."""


def encode(value: Any, path: str, tensors: Collector, scope: Scope = Scope.OWN) -> Any:
    """Converts a Python value to JSON data, with a placeholder for each tensor in it.

    The tensors themselves are added to the collector `tensors`, and `scope` says which rank writes
    them. `path` names the value in files and errors. Raises `TypeError` for a type that needs
    pickle.
    """
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, torch.Tensor):
        if is_wrapper(local_shard(value)):
            return subclasses.encode_wrapper(value, path, tensors, scope, encode, decode)
        if value.layout != torch.sparse_coo:
            return tensors.add(path, value, scope)
        parts = [value._indices(), value._values(), list(value.shape), value.is_coalesced()]
        return {"$sparse": encode(parts, path, tensors)}

    def each(values: Any) -> list[Any]:
        if set(map(type, values)) == {int}:  # such as the 625 numbers of Python's generator
            return list(values)
        return [encode(one, f"{path}/{i}", tensors, scope) for i, one in enumerate(values)]

    if isinstance(value, Mapping):
        pairs = [
            (encode(key, path, tensors), encode(one, f"{path}/{key}", tensors, scope))
            for key, one in value.items()
        ]
        tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind)), "$dict")
        if tag == "$dict" and all(type(key) is str and key[:1] != "$" for key in value):
            return dict(pairs)
        return {tag: pairs}
    if isinstance(value, list):
        return each(value)
    if isinstance(value, deque):
        return {"$deque": [each(value), value.maxlen]}
    for tag, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {tag: each(value)}
    return _encode_leaf(value, path, tensors)


def _encode_leaf(value: Any, path: str, tensors: Collector) -> Any:
    """Converts a single value that JSON lacks, such as a NumPy array or a path, to JSON data."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufcSU":
        raw = value.tobytes()
        if len(raw) > _INLINE_BYTES:
            raw = torch.frombuffer(bytearray(raw), dtype=torch.uint8)
        shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
        return {"$numpy": [value.dtype.str, shape, encode(raw, path, tensors)]}
    if value is NotSaved:
        return {"$built": None}
    if type(value) is bytes:
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, complex):
        return {"$complex": repr(value)}
    if isinstance(value, PurePath):
        return {"$path": str(value)}
    if isinstance(value, torch.dtype):
        return {"$dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"$device": str(value)}
    raise TypeError(
        f"{path} is a {type(value).__qualname__}, which cannot be saved without pickle. Keep "
        "tensors, arrays, numbers, strings and containers of them, or pass an object whose "
        "state_dict() and load_state_dict() convert it."
    )


def decode(
    node: Any, like: Any, tensors: Restorer, in_place: bool = False, *, fill_tensors: bool = False
) -> Any:
    """Converts the JSON data `node`, which `encode` returned, back to a Python value.

    Its tensors have no content until `tensors.read()` is called. `like` is the script's current
    value of the same variable, and supplies devices, meshes and container classes. With `in_place`,
    the containers, arrays and tensors in `like` are overwritten instead of new ones being made.
    With `fill_tensors`, only its tensors are.
    """
    if not isinstance(node, list | dict):
        return node

    def element(node: Any, old: Any) -> Any:
        return decode(node, old, tensors, in_place, fill_tensors=fill_tensors)

    def each(nodes: list[Any]) -> list[Any]:
        olds = list(like) if isinstance(like, list | tuple | deque) else []
        olds += [None] * (len(nodes) - len(olds))
        return [element(one, old) for one, old in zip(nodes, olds, strict=False)]

    def mapping(kind: Any, pairs: Any) -> Any:
        olds = like if isinstance(like, Mapping) else {}
        # A new value in a defaultdict is like its default, which may be a defaultdict too.
        default = like.default_factory if isinstance(like, defaultdict) else None
        values = {
            key: element(one, default() if default and _is_new(key, one, olds) else olds.get(key))
            for key, one in pairs
        }
        if in_place and isinstance(like, dict) and tensors.claim(like, node):
            like.clear()
            for key, value in values.items():  # a model's output may refuse update()
                like[key] = value
            return like
        if isinstance(like, defaultdict):
            return defaultdict(like.default_factory, values)
        return kind(values)

    if isinstance(node, list):
        if in_place and isinstance(like, list) and tensors.claim(like, node):
            like[:] = each(node)
            return like
        return each(node)
    if "$tensor" in node:
        return tensors.tensor(node, like, in_place or fill_tensors)
    if is_subclass(node):
        fill = in_place or fill_tensors
        return subclasses.decode_wrapper(node, like, tensors, fill, encode, decode)
    tag = next(iter(node), "")
    if tag[:1] != "$":
        return mapping(dict, node.items())
    body = node[tag]
    if tag == "$built":
        return like
    if tag in _MAPPINGS:
        return mapping(_MAPPINGS[tag], [(decode(key, None, tensors), one) for key, one in body])
    if tag == "$tuple" and len(getattr(like, "_fields", "")) == len(body) > 0:
        return type(like)(*each(body))
    if tag == "$set" and in_place and isinstance(like, set) and tensors.claim(like, node):
        like.clear()
        like.update(each(body))
        return like
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](each(body))
    if tag == "$deque":
        if in_place and isinstance(like, deque) and tensors.claim(like, node):
            elements = each(body[0])
            like.clear()
            like.extend(elements)
            return like
        return deque(each(body[0]), body[1])
    value = _decode_leaf(tag, body, tensors)
    return _refill_array(like, value, tensors) if tag == "$numpy" and in_place else value


def templates_in(node: Any, like: Any) -> Iterator[Template]:
    """Yields saved tensors, each with the `like` that `decode(node, like)` would give it.

    It follows only lists, tuples, and mappings with simple keys, and leaves out other tensors.
    """
    pairs: Iterable[tuple[Any, Any]] = ()
    if isinstance(node, dict) and "$tensor" in node:
        yield node, like
    elif isinstance(like, list | tuple):
        elements = node.get("$tuple") if isinstance(node, dict) else node
        pairs = zip(elements, like, strict=False) if isinstance(elements, list) else ()
    elif isinstance(like, Mapping) and isinstance(node, dict):
        tag = next(iter(node), "")
        entries = node[tag] if tag in _MAPPINGS else () if tag[:1] == "$" else node.items()
        pairs = [(one, like.get(key)) for key, one in entries if isinstance(key, str | int)]
    for one, old in pairs:
        yield from templates_in(one, old)


def _is_new(key: Any, node: Any, olds: Mapping[Any, Any]) -> bool:
    """Returns whether a saved dict entry needs a `defaultdict`'s default value as its template.

    It does if the live dict `olds` lacks `key`, and the saved value `node` is a JSON object that is
    not a tensor.
    """
    return key not in olds and isinstance(node, dict) and "$tensor" not in node


def _refill_array(like: Any, saved: Any, tensors: Restorer) -> Any:
    """Returns the array `like` with the saved content, or `saved` if `like` cannot take that."""
    import numpy

    if not (isinstance(like, numpy.ndarray) and isinstance(saved, numpy.ndarray)):
        return saved
    if (like.shape, like.dtype) != (saved.shape, saved.dtype):
        return saved
    if like.flags.writeable and tensors.claim_array(like):
        like[...] = saved
        return like
    # It may be a view of something that is restored too, and so be right already.
    tensors.read()
    return like if like.tobytes() == saved.tobytes() else saved


def _decode_leaf(tag: str, body: Any, tensors: Restorer) -> Any:
    """Decodes a value that is not a container from its JSON form, `{tag: body}`."""
    match tag:
        case "$float":
            return float(body)
        case "$complex":
            return complex(body)
        case "$bytes":
            return base64.b64decode(body)
        case "$path":
            return Path(body)
        case "$device":
            return torch.device(body)
        case "$dtype" if isinstance(vars(torch).get(body), torch.dtype):
            return vars(torch)[body]
        case "$sparse":
            indices, values, shape, coalesced = decode(body, None, tensors)
            tensors.read()
            return torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=coalesced, check_invariants=True
            )
        case "$numpy":
            import numpy

            dtype, shape, raw = decode(body, None, tensors)
            if isinstance(raw, torch.Tensor):
                tensors.read()
            array = numpy.frombuffer(bytearray(raw) if type(raw) is bytes else raw.numpy(), dtype)
            return array[0] if shape is None else array.reshape(shape)
    raise ValueError(f"the checkpoint holds a value of unknown kind {tag}: upgrade laststep")
