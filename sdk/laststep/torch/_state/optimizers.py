"""Defines how an optimizer is saved, compared with a checkpoint, and restored in place."""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from laststep.torch._checkpoint import flat_ranges
from laststep.torch._checkpoint.collector import Collector, Scope, Scopes
from laststep.torch._checkpoint.restorer import Restorer
from laststep.torch._checkpoint.tensors import fits
from laststep.torch._checkpoint.values import Template, decode, encode
from laststep.torch._introspection.heap import is_a
from laststep.torch._parallel import fsdp1
from laststep.torch._state.items import Item
from laststep_common.formats.tensor_files import is_subclass, is_tensor

Parameters = Callable[[], Mapping[int, tuple[str, Any]]]
"""A function that returns each of the State's tensors with its name, by the tensor's `id`."""
_COUNTERS = ("step", "mu_product", "eta", "mu")
"""The keys under which PyTorch's optimizers keep one number for a whole parameter."""


class OpaqueOptimizer(Item):
    """The item for an optimizer with a `state_dict` format of its own, and the base for all others.

    That state cannot be matched to parameters by name, so the parameters must keep their order.
    """

    kind = "opaque-optimizer"

    def __init__(self, name: str, value: Any, parameters: Parameters) -> None:
        super().__init__(name, value)
        self._state_parameters = parameters
        self.built_groups = len(value.param_groups)
        """How many parameter groups the script had built at `join`."""

    def record_as_built(self) -> None:
        """Records the optimizer's parameter groups as the script built them."""
        self.built_groups = len(self.value.param_groups)
        self._built = [dict(group) for group in self.value.param_groups]

    def metadata(self) -> dict[str, Any]:
        """Returns what a load needs to rebuild the optimizer's parameter groups.

        That is the number of groups at `join`, and each setting, such as `lr`, that began as a
        tensor and has since been replaced by another object.
        """
        # Groups may share a tensor, such as a learning rate, until the run gives one its own value.
        defaults = itertools.repeat(getattr(self.value, "defaults", {}))
        groups = zip(self.value.param_groups, itertools.chain(self._built, defaults), strict=False)
        replaced = [
            [number, key]
            for number, (group, built) in enumerate(groups)
            for key, value in built.items()
            if torch.is_tensor(value) and group.get(key) is not value
        ]
        return {"built_groups": self.built_groups, "replaced_tensors": replaced}

    def add_missing_parts(self, saved: Any, metadata: Mapping[str, Any]) -> None:
        """Adds the parameter groups that the saved run had added."""
        groups = self.value.param_groups
        if len(groups) < metadata.get("built_groups", len(saved["names"])):
            return  # the script has dropped a group, which `differences` reports
        by_name = dict(self._state_parameters().values())
        for names in saved["names"][len(groups) :]:
            if not by_name.keys() >= set(names):
                return
            parameters = [by_name[name] for name in names]
            named = "param_names" in groups[0]
            elements = list(zip(names, parameters, strict=True)) if named else parameters
            self.value.add_param_group({"params": elements})
        for number, key in metadata.get("replaced_tensors", ()):
            groups[number][key] = None  # so that the load does not write into the shared one

    def _names(self) -> list[list[str | None]]:
        """Returns the names of each group's parameters, with `None` for a nameless parameter."""
        known = {identity: name for identity, (name, _) in self._state_parameters().items()}
        groups = []
        for group in self.value.param_groups:
            own = dict(enumerate(group.get("param_names", ())))
            names = [known.get(id(each), own.get(i)) for i, each in enumerate(group["params"])]
            groups.append(names)
        return groups

    def _reordered(self, saved: Any) -> Iterator[str]:
        """Yields a message if the optimizer's parameters are not in the checkpoint's order."""
        for before, now in zip(_flat(saved["names"]), _flat(self._names()), strict=False):
            if before != now and before and now:
                yield (
                    f"{self.name}: has {now} where the checkpoint has {before}, and "
                    f"{type(self.value).__name__} needs its parameters in the same order"
                )
                return

    def save(self, tensors: Collector, scopes: Scopes) -> Any:
        """Returns the optimizer's own `state_dict` as JSON data, with its parameters' names."""
        with _requiring_rebuildable(tensors):
            state = encode(self.value.state_dict(), self.name, tensors, self._scope(scopes))
        return {"names": self._names(), "shapes": self._shapes(), "state": state}

    def _scope(self, scopes: Scopes) -> Scope:
        """Returns who writes the state. An unknown optimizer may spread it over the ranks."""
        return Scope.OWN

    def _parameters(self) -> list[Any]:
        return [parameter for group in self.value.param_groups for parameter in group["params"]]

    def _shapes(self) -> list[list[list[int]]]:
        return [[list(each.shape) for each in group["params"]] for group in self.value.param_groups]

    def differences(self, saved: Any) -> Iterator[str]:
        """Yields a line if the parameters are in another order or shape than in the checkpoint."""
        yield from self._reordered(saved)
        # FSDP1 gives an optimizer its shards, whose shapes follow from the number of ranks.
        shapes = zip(_flat(saved.get("shapes", [])), _flat(self._shapes()), strict=False)
        for index, (before, now) in enumerate(shapes):
            if before != now:
                yield f"{self.name}/{index}: {before} in the checkpoint, {now} now"

    def templates(self, saved: Any) -> Iterable[Template]:
        """Returns the saved tensors with those that the optimizer has created so far."""
        return super().templates(saved["state"])

    def load(self, saved: Any, tensors: Restorer) -> None:
        """Calls the optimizer's `load_state_dict`, keeping its existing groups and tensors."""
        with keeping_references(self.value):
            super().load(saved["state"], tensors)


class BitsAndBytesOptimizer(OpaqueOptimizer):
    """The item for an optimizer of bitsandbytes.

    Its `load_state_dict` holds the state twice on the GPU, and turns paged tensors into plain ones.
    So the optimizer creates its own tensors, and the load fills those.
    """

    def _scope(self, scopes: Scopes) -> Scope:
        trained = [each for each in self._parameters() if self.value.state.get(each)]
        is_replicated = all(scopes.get(id(each)) is Scope.REPLICATED for each in trained)
        # Not `REPLICATED`: ranks of an earlier release in the job would divide those otherwise.
        return Scope.FIRST if trained and is_replicated else Scope.OWN

    def load(self, saved: Any, tensors: Restorer) -> None:
        """Restores the groups' settings and each parameter's state, in place."""
        optimizer, parameters = self.value, self._parameters()
        groups = list(enumerate(optimizer.param_groups))
        places = [(group, n, i) for n, group in groups for i in range(len(group["params"]))]
        stepped = {index for index, node in saved["state"]["state"].get("$dict", ()) if node}
        optimizer.check_overrides()  # which decides the number of bits for each parameter
        for index, (group, *position) in enumerate(places):
            if index not in stepped:
                optimizer.state.pop(parameters[index], None)
            elif not optimizer.state.get(parameters[index]):
                optimizer.init_state(group, parameters[index], *position)
        loaded = decode(saved["state"], optimizer.state_dict(), tensors, fill_tensors=True)
        tensors.read()
        for index in stepped:
            values = loaded["state"][index]
            nested = [values.pop(key) for key in list(values) if isinstance(values[key], dict)]
            _refill(optimizer.state[parameters[index]], dict(ChainMap(values, *nested)))
        for group, settings in zip(optimizer.param_groups, loaded["param_groups"], strict=False):
            _refill(group, settings | {"params": group["params"]})


class Optimizer(OpaqueOptimizer):
    """The item for an optimizer with PyTorch's usual `state_dict`.

    The state of each parameter follows that parameter's name, or its index if it has no name.
    """

    kind = "optimizer"
    precedence = 1
    is_partition = False
    """Whether the optimizer is one rank's part of a `ZeroRedundancyOptimizer`."""

    def flat_ranges(self) -> dict[int, flat_ranges.FlatRange]:
        """Returns which range of each parameter FSDP1 has given this rank, by its index.

        It is empty unless the optimizer is PyTorch's, whose state can be cut as the parameter is.
        """
        if self.is_partition or not type(self.value).__module__.startswith("torch.optim."):
            return {}
        found = enumerate(map(fsdp1.range_of, self._parameters()))
        return {index: part for index, part in found if part}

    def _shapes(self) -> list[list[list[int]]]:
        ranges, indices = self.flat_ranges(), itertools.count()
        return [
            [list(part.shape) if (part := ranges.get(next(indices))) else each for each in group]
            for group in super()._shapes()
        ]

    def save(self, tensors: Collector, scopes: Scopes) -> Any:
        """Returns each parameter's name, shape and optimizer state, and the groups' settings."""
        rest = dict(self.value.state_dict())
        parameters = dict(enumerate(self._parameters()))
        # Optimizers from elsewhere may spread their state over the ranks, even under DDP.
        mirrored = type(self.value).__module__.startswith(("torch.optim.", "torchao.optim.adam"))
        ranges = self.flat_ranges()
        names = self._names()
        labels = dict(enumerate(_flat(names)))
        state = []
        for index, values in rest.pop("state").items():
            scope = scopes.get(id(parameters.get(index)), Scope.OWN) if mirrored else Scope.OWN
            # Ranks share the writing by this path, and need not list their parameters alike.
            path = f"{self.name}/{labels.get(index) or index}"
            marked = _marked(values, parameters.get(index), ranges.get(index))
            with _requiring_rebuildable(tensors):
                state.append([index, encode(marked, path, tensors, scope)])
        # A rank keeps no state for a parameter of which it has no element.
        elsewhere = [[index, part.first_holder] for index, part in ranges.items() if not part.count]
        return {
            **({"elsewhere": elsewhere} if elsewhere else {}),
            "names": names,
            "shapes": self._shapes(),
            "state": state,
            "rest": encode(rest, self.name, tensors),
        }

    def differences(self, saved: Any) -> Iterator[str]:
        """Yields a line for each parameter that has changed its group or its shape."""
        # A checkpoint from before the run added a group, such as the best one, leaves it alone.
        count = max(len(saved["shapes"]), self.built_groups)
        before, now = ([len(group) for group in each] for each in (saved["shapes"], self._shapes()))
        if before != now[:count]:
            yield f"{self.name}: groups of {before} parameters in the checkpoint, {now} now"
            return
        names = self._names()[:count]
        if found := [f"{self.name}: {each}" for each in _regrouped(saved["names"], names)]:
            yield from found
            return
        if isinstance(self.value, torch.optim.LBFGS):
            # It keeps one flat vector for all parameters.
            yield from self._reordered(saved)
        shapes, moves = _flat(self._shapes()), _moves(saved["names"], names)
        for index, shape in enumerate(_flat(saved["shapes"])):
            if shape != shapes[moves[index]]:
                yield f"{self.name}/{index}: {shape} in the checkpoint, {shapes[moves[index]]} now"

    def templates(self, saved: Any) -> Iterator[Template]:
        """Yields each tensor of a parameter's state with its present value, or the parameter."""
        if len(saved["names"]) > len(self.value.param_groups):
            return  # the load has yet to add groups
        parameters = dict(enumerate(self._parameters()))
        moves = _moves(saved["names"], self._names()[: len(saved["names"])])
        present, ranges = self.value.state_dict()["state"], self.flat_ranges()
        for index, node in saved["state"]:
            index = moves.get(index, index)
            old = present[index] if isinstance(present.get(index), dict) else {}
            for key, one in node.items() if isinstance(node, dict) else ():
                if is_tensor(one) and index in ranges:
                    yield one, flat_ranges.mark(parameters[index], ranges[index])
                elif is_tensor(one):
                    yield one, old[key] if fits(one, old.get(key)) else parameters.get(index)

    def load(self, saved: Any, tensors: Restorer) -> None:
        """Restores each parameter's state, also if the parameters are now in another order.

        The state of groups that were added after the checkpoint stays as it is.
        """
        optimizer, count = self.value, len(saved["names"])
        parameters = dict(enumerate(self._parameters()))
        moves = _moves(saved["names"], self._names()[:count])
        present = optimizer.state_dict()
        state = {
            i: each for i, each in present["state"].items() if i in parameters and i not in moves
        }
        ranges = self.flat_ranges()
        for index, node in self._own_state(saved, moves, tensors).items():
            parameter, old = parameters.get(index), present["state"].get(index)
            if (part := ranges.get(index)) and not (part.count or old):
                continue
            if part:
                old = _marked(old, parameter, part)
                parameter = flat_ranges.mark(parameters[index], part)
            state[index] = decode_state(node, parameter, old, tensors)
        rest = decode(saved["rest"], None, tensors)
        rest["param_groups"] += present["param_groups"][count:]
        for group, now in zip(rest["param_groups"], optimizer.param_groups, strict=True):
            _keep_own_names(group, now)
        tensors.read()
        # load_state_dict would make a copy of each tensor in its parameter's type, and so round
        # float32 to bfloat16. Such tensors get their places afterwards.
        direct = {
            (index, key): value
            for index, values in state.items()
            if index in parameters and isinstance(values, dict)
            for key, value in values.items()
            if torch.is_tensor(value) and key != "step" and value.dtype != parameters[index].dtype
        }
        for (index, key), value in direct.items():
            state[index][key] = value.new_empty(0) if type(value) is torch.Tensor else value
        with keeping_references(optimizer):
            optimizer.load_state_dict({"state": state, **rest})
            for (index, key), value in direct.items():
                optimizer.state[parameters[index]][key] = value.to(parameters[index].device)

    def _own_state(self, saved: Any, moves: dict[int, int], tensors: Restorer) -> dict[int, Any]:
        """Returns each parameter's saved state, by the index that the parameter has now.

        After a resize under FSDP1, a rank may hold a parameter whose state another has saved.
        """
        state, parameters = dict(saved["state"]), self._parameters()
        for index, rank in saved.get("elsewhere", ()):
            if parameters[moves[index]].numel():
                theirs = dict(tensors.item_saved_by(rank, self.name)["state"])
                state |= {index: theirs[index]} if index in theirs else {}
        return {moves.get(index, index): node for index, node in state.items()}


class ZeroOptimizer(Optimizer):
    """The item for a `ZeroRedundancyOptimizer`.

    Each rank saves its local optimizer, because the wrapper's `state_dict` needs a collective.
    """

    kind = "zero-optimizer"

    def _local(self) -> Optimizer:
        """Returns an item for the inner optimizer, which holds this rank's part of the state."""
        local = Optimizer(self.name, self.value.optim, self._state_parameters)
        local.is_partition = True
        return local

    def flat_ranges(self) -> dict[int, flat_ranges.FlatRange]:
        """Returns no ranges, since each rank saves its own partition."""
        return {}

    def tensors(self) -> Iterable[Any]:
        """Returns the tensors in this rank's part of the optimizer state."""
        return self._local().tensors()

    def add_missing_parts(self, saved: Any, metadata: Mapping[str, Any]) -> None:
        """Adds the parameter groups that the saved run had added."""
        super().add_missing_parts({"names": metadata.get("names", [])}, metadata)

    def metadata(self) -> dict[str, Any]:
        """Returns what a load needs to rebuild the parameter groups, with their parameters' names.

        The names cover the whole optimizer, whereas `save` covers only this rank's partition.
        """
        return super().metadata() | {"names": self._names()}

    def save(self, tensors: Collector, scopes: Scopes) -> Any:
        """Returns this rank's partition of the optimizer state, and the groups' settings, as JSON.

        It also records that the checkpoint cannot be loaded by another number of ranks.
        """
        tensors.resizable = False
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            for group in self.value.param_groups
        ]
        local = self._local().save(tensors, {})
        return {"local": local, "groups": encode(groups, f"{self.name}/groups", tensors)}

    def differences(self, saved: Any) -> Iterator[str]:
        """Yields a line for each way in which this rank's saved state does not fit."""
        return self._local().differences(saved["local"])

    def load(self, saved: Any, tensors: Restorer) -> None:
        """Restores this rank's optimizer state, and the settings of all groups."""
        groups = decode(saved["groups"], None, tensors)
        self._local().load(saved["local"], tensors)
        for group, settings in zip(self.value.param_groups, groups, strict=True):
            _keep_own_names(settings, group)
            group.update({key: _in_place(group.get(key), new) for key, new in settings.items()})


def optimizer_item(name: str, optimizer: Any, parameters: Parameters) -> OpaqueOptimizer:
    """Returns an item of the kind that can save `optimizer`."""
    if is_a(optimizer, "ZeroRedundancyOptimizer"):
        return ZeroOptimizer(name, optimizer, parameters)
    if type(optimizer).state_dict.__module__.startswith("bitsandbytes."):
        return BitsAndBytesOptimizer(name, optimizer, parameters)
    has_usual_state = type(optimizer).state_dict is torch.optim.Optimizer.state_dict
    return (Optimizer if has_usual_state else OpaqueOptimizer)(name, optimizer, parameters)


def without_random_rounding(scopes: Scopes, optimizers: Iterable[Any]) -> Scopes:
    """Returns `scopes` without the parameters that torchao rounds at random on each rank."""
    groups = (g for o in optimizers if vars(o).get("bf16_stochastic_round") for g in o.param_groups)
    rounded = {id(p) for group in groups for p in group["params"] if p.dtype == torch.bfloat16}
    return {key: each for key, each in scopes.items() if key not in rounded} if rounded else scopes


@contextlib.contextmanager
def keeping_references(optimizer: Any) -> Iterator[None]:
    """Makes an optimizer's `load_state_dict`, within the block, fill its existing objects.

    `load_state_dict` makes new groups and tensors, while a script or a captured CUDA graph goes on
    using the old ones.
    """
    groups, state = optimizer.param_groups, optimizer.state
    elements, entries = list(groups), dict(state)
    yield
    for old, new in zip(elements, optimizer.param_groups, strict=False):
        _refill(old, new)
    groups[:] = elements + optimizer.param_groups[len(elements) :]
    loaded = dict(optimizer.state)
    for key in loaded.keys() & entries.keys():
        if isinstance(entries[key], dict) and isinstance(loaded[key], dict):
            loaded[key] = _refill(entries[key], loaded[key])
    state.clear()
    state.update(loaded)
    if optimizer.param_groups is not groups:
        optimizer.param_groups = groups
    if optimizer.state is not state:
        optimizer.state = state


@contextlib.contextmanager
def _requiring_rebuildable(tensors: Collector) -> Iterator[None]:
    """Raises `TypeError` if the block saves a tensor subclass that a load could not build."""
    count = len(tensors.in_place_only)
    yield
    for path in tensors.in_place_only[count:]:
        raise TypeError(
            f"{path} is of a tensor subclass that cannot be built again without pickle. Have its "
            "__tensor_flatten__ return only numbers, strings, dtypes and containers of them"
        )


def _marked(state: Any, parameter: Any, part: flat_ranges.FlatRange | None) -> Any:
    """Returns a parameter's state, with a mark on each tensor that FSDP1 has cut as it has that."""
    if part is None or not isinstance(state, dict):
        return state
    return {
        key: flat_ranges.mark(value, part)
        if key not in _COUNTERS and torch.is_tensor(value) and value.shape == parameter.shape
        else value
        for key, value in state.items()
    }


def _refill(old: dict[Any, Any], new: Mapping[Any, Any]) -> dict[Any, Any]:
    """Replaces the content of the dict `old` by that of `new`, and returns `old`.

    A tensor in `old` is overwritten in place if the new value has the same shape and dtype.
    """
    merged = {key: _in_place(old.get(key), value) for key, value in new.items()}
    old.clear()
    old.update(merged)
    return old


def _in_place(old: Any, new: Any) -> Any:
    """Returns `old` filled with the value of `new` if it is a tensor that fits, and else `new`."""
    if type(old) is tuple and type(new) is tuple and len(old) == len(new):
        return tuple(map(_in_place, old, new))
    if not isinstance(old, torch.Tensor) or old is new or old.is_sparse:
        return new
    if isinstance(new, int | float) and old.numel() == 1:
        return old.fill_(new)
    alike = isinstance(new, torch.Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype)
    return old.copy_(new) if alike and not new.is_sparse else new


def _flat(groups: list[list[Any]]) -> list[Any]:
    return [element for group in groups for element in group]


def _regrouped(before: list[list[Any]], now: list[list[Any]]) -> Iterator[str]:
    """Yields a line for each named parameter that is in another group than in the checkpoint."""
    for number, (old, new) in enumerate(zip(before, now, strict=True)):
        if any(old) and any(new):
            for name in filter(None, Counter(old) - Counter(new)):
                yield f"{name} is in group {number} only in the checkpoint"
            for name in filter(None, Counter(new) - Counter(old)):
                yield f"{name} is not in group {number} in the checkpoint"


def _moves(before: list[list[Any]], now: list[list[Any]]) -> dict[int, int]:
    """Maps each parameter's index in the checkpoint to its index now.

    Parameters without names keep their order.
    """
    moves: dict[int, int] = {}
    for old, new in zip(before, now, strict=True):
        start = len(moves)
        sources, targets = (
            sorted((name or "" if any(old) and any(new) else "", i) for i, name in enumerate(names))
            for names in (old, new)
        )
        moves |= {start + a: start + b for (_, a), (_, b) in zip(sources, targets, strict=True)}
    return moves


def _keep_own_names(saved_group: dict[str, Any], group: dict[str, Any]) -> None:
    """Replaces `param_names` in a parameter group from a checkpoint by those of the live `group`.

    The script may now list the parameters in another order than when it saved.
    """
    if "param_names" in saved_group and "param_names" in group:
        saved_group["param_names"] = group["param_names"]


def _template(key: str, parameter: Any) -> Any:
    """Returns the tensor whose device, mesh and shard a parameter's new state under `key` gets."""
    shard = flat_ranges.flat_shard(parameter)
    return shard.source if shard and key in _COUNTERS else parameter


def decode_state(node: Any, parameter: Any, old: Any, tensors: Restorer) -> Any:
    """Decodes one parameter's optimizer state, into its existing tensors where they fit.

    New tensors get the device and the mesh of the parameter.
    """
    if not (old and isinstance(old, dict) and isinstance(node, dict) and node.keys() & old.keys()):
        like = {key: _template(key, parameter) for key in node} if isinstance(node, dict) else None
        return decode(node, like, tensors)
    return {
        key: decode(one, old[key], tensors, fill_tensors=True)
        if key in old and (not (is_tensor(one) or is_subclass(one)) or fits(one, old[key]))
        else decode(one, _template(key, parameter), tensors)
        for key, one in node.items()
    }
