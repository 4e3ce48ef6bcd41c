"""Computes *digests*: short texts that are equal for equal values, in any process.

A digest reads only a sample of a large value, so that it is cheap enough for every save.
"""

from __future__ import annotations

import ctypes
import itertools
import random
import sys
import threading
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import torch

from laststep.torch._checkpoint.wrappers import is_wrapper, leaves, local_shard

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
SEQUENCES = (list, tuple, deque, set, frozenset)
_LONGEST_TEXT = 60
_ELEMENTS_READ = 4096
_ENTRIES_READ = 100_000
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_in_progress = threading.local()


def digest(value: Any) -> str:
    """Returns a small value's `repr`, a large value's checksum, or else the name of its type."""
    text = repr(value) if type(value) in SCALARS else _text_or_type(value)
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"<{type(value).__name__} {zlib.crc32(text.encode(errors='replace')):08x}>"


def write_marks(value: Any) -> list[Any]:
    """Returns version counters and checksums that reveal in-place changes to `value`.

    They complement `digest`, which reads only a sample of a large value and would miss a change to
    a few elements. They can be compared only within one process.
    """
    numpy = sys.modules.get("numpy")
    if isinstance(value, torch.Tensor):
        version = None if value.is_inference() else value._version
        # An update of a parameter changes it throughout, and a frozen model may be very large.
        return [version, None if isinstance(value, torch.nn.Parameter) else _sum_of_bits(value)]
    if numpy and isinstance(value, numpy.ndarray):
        # A file that is mapped into memory may be far larger than the memory.
        if value.size <= _ELEMENTS_READ or isinstance(value, numpy.memmap):
            return []
        return [zlib.crc32(value.ravel("K"))] if value.flags.writeable else []
    if not isinstance(value, dict | list | tuple | deque):
        return []
    elements = tuple(value.values() if isinstance(value, dict) else value)
    if SCALARS.issuperset(map(type, elements)):
        return [hash(elements)] if len(elements) >= _ENTRIES_READ else []
    return [mark for each in elements for mark in write_marks(each)]


def generator_state(value: Any) -> Any:
    """Returns the state of a random number generator, or `None` if `value` is anything else."""
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate()
    if numpy_random := sys.modules.get("numpy.random"):
        if isinstance(value, numpy_random.Generator):
            return value.bit_generator.state
        if isinstance(value, numpy_random.RandomState):
            return value.get_state(legacy=False)
    return None


def set_generator_state(generator: Any, state: Any) -> None:
    """Sets a random number generator to a state that `generator_state` returned."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def has_data(tensor: Any) -> bool:
    """Returns whether a tensor, or this rank's shard of it, has plain memory that can be read."""
    if is_wrapper(local := local_shard(tensor)):
        return all(map(has_data, leaves(local)))
    if local.is_meta or torch.nn.parameter.is_lazy(local) or local.is_quantized:
        return False
    if local.layout != torch.strided or local.is_nested:
        return False
    try:
        # FSDP frees a parameter's storage and leaves the views of it, with their offsets.
        return not local.numel() or bool(local.data_ptr() and local.untyped_storage().nbytes())
    except RuntimeError:  # it was made inside vmap() or another function transform
        return False


def _sum_of_bits(tensor: Any) -> int | None:
    """Returns a checksum of all elements of a large, contiguous tensor, or `None` for any other.

    It reveals a write through `.data`, which does not raise the tensor's version counter.
    """
    if is_wrapper(local := local_shard(tensor)):
        return hash(tuple(map(_sum_of_bits, leaves(local))))
    is_flat = local.layout == torch.strided and local.is_contiguous() and not local.is_complex()
    if not is_flat or local.is_neg() or local.numel() <= _ELEMENTS_READ:
        return None
    kind = _INTEGERS[local.itemsize]
    return int(local.detach().view(kind).sum(dtype=kind))  # a wider type would need a copy


def _text_or_type(value: Any) -> str:
    """Returns a text that describes a value's content, or only its type's name if that fails.

    It fails for a container that contains itself, and for a value that raises when it is read.
    """
    ancestors = vars(_in_progress).setdefault("ids", set())
    if id(value) in ancestors:
        return f"<{type(value).__name__}>"
    ancestors.add(id(value))
    try:
        return _text(value)
    except Exception:  # a mapping may be a closed file, or a configuration with a missing value
        return f"<{type(value).__name__}>"
    finally:
        ancestors.remove(id(value))


def _text(value: Any) -> str:
    """Returns a text that describes a value's content, which `digest` then shortens."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, torch.Tensor):
        return _tensor_text(value)
    if isinstance(value, Mapping):
        return (
            "{"
            + ", ".join(f"{digest(k)}: {digest(v)}" for k, v in _spaced_sample(value.items()))
            + "}"
        )
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(digest, value))) + "}"
    if isinstance(value, SEQUENCES):
        return "[" + ", ".join(map(digest, _spaced_sample(value))) + "]"
    if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind != "O":
        sample = value[_sample(value.shape)]
        return f"<array {list(value.shape)} {zlib.crc32(sample.tobytes()):08x}>"
    if numpy and isinstance(value, numpy.generic):
        return repr(value.item())
    if isinstance(value, PurePath | torch.dtype | torch.device | int | float | str):
        return str(value)
    if (state := generator_state(value)) is not None:
        return f"<generator {zlib.crc32(_text(state).encode()):08x}>"
    if hasattr(type(value), "__members__"):  # a member of an enum
        return str(value)
    # Functions and classes have a name of their own.
    name = getattr(value, "__name__", None) if callable(value) else None
    name = name if isinstance(name, str) else type(value).__name__
    return f"<{name.removeprefix('FSDP')}>"  # fully_shard renames the class of a module


def _spaced_sample(elements: Any) -> Iterator[Any]:
    """Yields all elements of a collection, or evenly spaced ones and the length if it is huge.

    This keeps checksums cheap for values such as a dataset's index.
    """
    yield from itertools.islice(elements, 0, None, len(elements) // _ENTRIES_READ + 1)
    if len(elements) >= _ENTRIES_READ:
        yield "length", len(elements)


def _tensor_text(tensor: Any) -> str:
    """Returns a tensor's shape with a checksum of a sample of its elements."""
    if tensor.layout == torch.sparse_coo:
        return _text([tensor._indices(), tensor._values()])
    if not has_data(tensor):
        return f"<{type(tensor).__name__}>"
    if is_wrapper(local := local_shard(tensor)):
        return ", ".join(map(_tensor_text, leaves(local)))
    local = local.detach()
    if local.numel() == 1:  # such as a learning rate, which an edit reads back as a number
        return repr(local.item())
    sample = local[_sample(local.shape)].resolve_conj().resolve_neg().cpu().contiguous()
    content = ctypes.string_at(sample.data_ptr(), sample.nbytes) if sample.numel() else b""
    return f"<tensor {list(local.shape)} {zlib.crc32(content):08x}>"


def _sample(shape: Any) -> tuple[slice, ...]:
    """Returns slices that pick a grid of a few thousand elements, or all of a smaller array."""
    counts, left = {}, _ELEMENTS_READ
    axes = sorted(range(len(shape)), key=lambda axis: shape[axis])
    for done, axis in enumerate(axes):
        counts[axis] = max(1, min(shape[axis], round(left ** (1 / (len(axes) - done)))))
        left //= counts[axis]
    return tuple(slice(None, None, max(1, n // counts[axis])) for axis, n in enumerate(shape))
