"""Finds NaN and infinity in the weights that are being trained, and in their optimizers' state.

Buffers, frozen parameters, gradients and other values are left out, since they may be infinite on
purpose. So is an infinity in a parameter that had one before training began.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from laststep.checkpoint import Checkpoint
from laststep.torch._checkpoint.tensors import CODES, address_of
from laststep.torch._checkpoint.wrappers import is_wrapper, local_data
from laststep_common.formats.tensor_files import PAIRS, Box

Named = Iterable[tuple[str, Any]]
Allowed = frozenset[str]
"""The values among `nan`, `inf` and `-inf` that a tensor may hold."""

_INFINITIES = frozenset({"inf", "-inf"})
_ELEMENTS_AT_ONCE = 1 << 22
"""The size of the parts in which a tensor is checked if reading it takes a copy."""
_READ_IN_PLACE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class FiniteCheck:
    """Checks at each save that the trained parameters and optimizer state have no NaN or infinity.

    It remembers which parameters held such values before training, as a mask may, and allows those.
    """

    def __init__(self) -> None:
        self._at_start: dict[str, Allowed] = {}
        self._knows_start = False

    def note_start(self, named: Named) -> None:
        """Records which parameters hold NaN or infinity before training, so that saves allow that.

        `named` has (name, parameter) pairs.
        """
        self._knows_start = True
        floats = {name: each for name, each in named if _has_numbers(each)}
        found = zip(floats, not_finite(list(floats.values())), strict=True)
        self._at_start = {name: frozenset(kinds) for name, kinds in found if kinds}

    def resume(self, described: Mapping[str, Iterable[str]]) -> None:
        """Loads a checkpoint's list of the parameters that held NaN or infinity before training.

        `described` is what `describe` returned for that checkpoint. Later saves allow those values.
        """
        # NaN in what this attempt built may be memory that was left for the load to fill. Its
        # infinities still count, since the ranks may now hold other shards.
        own = {name: kinds & _INFINITIES for name, kinds in self._at_start.items()}
        self._at_start = {
            name: kinds
            for name in own.keys() | described.keys()
            if (kinds := frozenset({*own.get(name, ()), *described.get(name, ())}))
        }

    def describe(self) -> dict[str, list[str]]:
        """Returns which of `nan`, `inf` and `-inf` each parameter held before training, by name."""
        return {name: sorted(kinds) for name, kinds in self._at_start.items()}

    def by_address(self, named: Named, optimizers: Iterable[Any]) -> dict[Any, Allowed]:
        """Maps each tensor that a save must check to the non-finite values that it may hold.

        The tensors are the trained ones among the (name, parameter) pairs in `named`, and the state
        of `optimizers`. The keys come from `address_of`.
        """
        return {address_of(each): allowed for _, each, allowed in self._watched(named, optimizers)}

    def mark(self, checkpoint: Checkpoint, named: Named, optimizers: Iterable[Any]) -> None:
        """Flags the checkpoint if this rank's weights or optimizer state have gone non-finite.

        It is for saves that `State` does not write, such as Lightning's, and reads the live
        tensors. `named` has (name, parameter) pairs.
        """
        mark(checkpoint, list(self._watched(named, optimizers)))

    def _watched(
        self, named: Named, optimizers: Iterable[Any]
    ) -> Iterator[tuple[str, Any, Allowed]]:
        """Yields the tensors to check for NaN and infinity: trained parameters and optimizer state.

        Each result is a name, the tensor, and which of `nan`, `inf` and `-inf` it is allowed to
        hold.
        """
        parameters = {id(each): (name, each) for name, each in named}
        states: dict[int, Any] = {}
        idle: set[int] = set()
        for outer in optimizers:
            optimizer = getattr(outer, "optim", outer)  # ZeRO keeps its state in an inner one
            own = {id(key): state for key, state in getattr(optimizer, "state", {}).items()}
            states |= {key: state for key, state in own.items() if state}
            for number, group in enumerate(optimizer.param_groups):
                for each in group["params"]:
                    parameters.setdefault(id(each), (f"a parameter of group {number}", each))
                    # One that no step has reached may never have been initialized.
                    if any(own.values()) and id(each) not in states:
                        idle.add(id(each))
        for key, (name, parameter) in parameters.items():
            if key not in states and (key in idle or not parameter.requires_grad):
                continue
            # Without a check at the start, no infinity can be told from one that is meant.
            allowed = self._at_start.get(name, frozenset()) if self._knows_start else _INFINITIES
            if _has_numbers(parameter):
                yield name, parameter, allowed
            state = states.get(key)
            for label, value in state.items() if isinstance(state, dict) else ():
                # A lone number beside a larger parameter is a counter, a bound or a best value.
                if _has_numbers(value) and (value.numel() > 1 or value.shape == parameter.shape):
                    yield f"the optimizer's {label} of {name}", value, allowed


def mark(checkpoint: Checkpoint, watched: Sequence[tuple[str, Any, Allowed]]) -> None:
    """Flags the checkpoint as not finite if one of the tensors has an unexpected NaN or infinity.

    `watched` has each tensor's name, the tensor, and which of `nan`, `inf` and `-inf` it is allowed
    to hold. The checkpoint records the name of the first tensor that fails.
    """
    found = not_finite([tensor for _, tensor, _ in watched])
    for (name, _, allowed), kinds in zip(watched, found, strict=True):
        if kinds - allowed:
            checkpoint.mark_not_finite(name)
            return


def not_finite(tensors: Sequence[Any]) -> list[set[str]]:
    """Returns, for each tensor, which of `nan`, `inf` and `-inf` occur in this rank's part of it.

    It looks only at the minimum and the maximum, so a tensor with a NaN reports only `nan`.
    """
    queued: dict[Any, list[tuple[int, torch.Tensor]]] = {}
    for number, tensor in enumerate(tensors):
        for part in _readable(local_data(tensor).detach()):
            ends = queued.setdefault((part.device, part.dtype), [])
            ends += [(number, end) for end in torch.aminmax(part)]
    found: list[set[str]] = [set() for _ in tensors]
    for ends in queued.values():
        values = torch.stack([end for _, end in ends]).tolist()
        for (number, _), value in zip(ends, values, strict=True):
            if not math.isfinite(value):
                found[number].add(str(value))
    return found


def _readable(data: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields a tensor in a form that `torch.aminmax` accepts, without making a large copy.

    A contiguous tensor of a common float type comes whole, and any other in small blocks.
    """
    if not data.numel():
        return
    if data.dtype in _READ_IN_PLACE and data.is_contiguous():
        yield data
        return
    for box in Box.whole(data.shape).blocks(_ELEMENTS_AT_ONCE):
        part = data[tuple(slice(a, a + n) for a, n in zip(box.offsets, box.shape, strict=True))]
        if part.is_complex():
            yield torch.view_as_real(part.resolve_conj())
        else:
            yield part if part.dtype in _READ_IN_PLACE else part.float()


def _has_numbers(value: Any) -> bool:
    """Returns whether `value` is a tensor that this rank can check for NaN and infinity.

    It has to be dense, of a float or complex type, and have its memory allocated.
    """
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    data = local_data(value)
    if is_wrapper(data) or CODES.get(data.dtype) == PAIRS:  # float4 has neither NaN nor infinity
        return False
    is_array = data.layout == torch.strided and not (data.is_nested or data.is_meta)
    is_float = data.dtype in CODES and (data.is_floating_point() or data.is_complex())
    # The first FSDP frees the memory of a parameter that it has sharded.
    return bool(is_array and is_float and data.data_ptr() and data.untyped_storage().nbytes())
