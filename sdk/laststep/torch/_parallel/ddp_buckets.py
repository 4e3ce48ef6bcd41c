"""Reads the order of DDP's gradient buckets, and replays that order to a new wrapper.

DDP reduces its first backward pass in one bucket, and then rebuilds its buckets in the order in
which the gradients became ready. The buckets decide the order in which the ranks' numbers are
added, so a resumed run would round its first step differently. A checkpoint therefore holds the
order, and a resume replays it to the reducer as a backward pass with no gradients. That needs no
input and runs no model code, but it uses private methods of the reducer.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def rebuilds_buckets(wrapper: Any) -> bool:
    """Returns whether a DDP wrapper rebuilds its gradient buckets after the first backward pass."""
    return wrapper.logger is not None and (
        wrapper.static_graph or not wrapper.find_unused_parameters
    )


def order_matters(wrapper: Any) -> bool:
    """Returns whether a DDP wrapper has over two ranks, so that bucket order affects rounding."""
    # Two numbers add up to the same in either order.
    return bool(wrapper.process_group.size() > 2)


def reduced_count(wrapper: Any) -> int:
    """Returns the number of parameter tensors whose gradients a DDP wrapper reduces."""
    return int(wrapper._get_ddp_logging_data()["num_parameter_tensors"])


def gradient_order(wrapper: Any) -> list[int]:
    """Returns the order of the parameters in a DDP wrapper's gradient buckets, as their indices.

    If DDP is about to rebuild its buckets, this is the new order. The list is empty for a wrapper
    that never rebuilds them.
    """
    if not rebuilds_buckets(wrapper):
        return []
    # The log lags behind the reducer by a pass, unless it is brought up to date.
    wrapper.logger.set_runtime_stats_and_log()
    log = wrapper._get_ddp_logging_data()
    text = log.get("prev_iteration_grad_ready_order_indices", "")
    if not wrapper.static_graph:
        text = log.get("rebuilt_per_bucket_param_indices") or text
    return [int(index) for index in re.findall(r"\d+", text)]


def can_replay(wrapper: Any, order: list[int]) -> bool:
    """Returns whether `replay_order` can give a DDP wrapper the saved bucket order `order`.

    It cannot if, for example, the wrapper now reduces another number of parameters.
    """
    if not rebuilds_buckets(wrapper) or wrapper.mixed_precision is not None:
        return False
    if wrapper.static_graph:  # where a gradient may come several times in a pass, or never
        return max(order) < reduced_count(wrapper)
    return sorted(order) == list(range(reduced_count(wrapper)))


def replay_order(wrapper: Any, order: list[int]) -> None:
    """Makes a DDP wrapper rebuild its buckets in `order`, and leaves the gradients unchanged.

    This is a collective, so all ranks of the wrapper must call it together.
    """
    reducer = wrapper.reducer
    gradients = [(parameter, parameter.grad) for parameter in wrapper.module.parameters()]
    for parameter, _ in gradients:
        # With a static graph, a parameter that has no gradient now would count as unused for good.
        is_used = wrapper.static_graph and parameter.requires_grad
        parameter.grad = torch.zeros_like(parameter) if is_used else None
    for module in wrapper.module.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            # The reducer takes a missing gradient for zeros, unless it expects a sparse one.
            module.weight.grad = _no_rows(module.weight)

    reducer._reset_state()
    if wrapper.static_graph:
        # Its first pass only counts the gradients, and reduces them all at the end.
        _backward(reducer, order, then=reducer._delay_all_reduce)
        wrapper._static_graph_delay_allreduce_enqueued = True
    _backward(reducer, order)
    for parameter, gradient in gradients:
        parameter.grad = gradient


def _backward(reducer: Any, order: list[int], then: Callable[[], None] | None = None) -> None:
    """Fakes a backward pass in which DDP's reducer sees the gradients become ready in `order`.

    No model code runs. `then` is called after the last gradient, still inside the pass.
    """

    def mark_gradients_ready(_: torch.Tensor) -> None:
        for index in order:
            reducer._autograd_hook(index)
        if then:
            then()

    reducer.prepare_for_forward()
    reducer.prepare_for_backward([])
    # The reducer finishes in a callback of the autograd engine, so this has to run inside it.
    trigger = torch.zeros((), device="cpu", requires_grad=True)
    trigger.register_hook(mark_gradients_ready)  # type: ignore[no-untyped-call]
    trigger.backward()  # type: ignore[no-untyped-call]


def _no_rows(weight: torch.Tensor) -> torch.Tensor:
    """Returns an empty sparse gradient for an embedding's weight."""
    rows = torch.zeros((1, 0), dtype=torch.int64, device=weight.device)
    return torch.sparse_coo_tensor(rows, weight.detach()[:0], weight.shape, check_invariants=True)
