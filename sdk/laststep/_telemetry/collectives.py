"""Times how long this rank waits for the others in PyTorch's DDP or FSDP, to find stragglers.

The times go to a `Workload`. The module imports no framework, so it works with any script. It adds
no collective, no synchronisation with a GPU, and no hook on an `nn.Module`, which `torch.compile`
and `deepcopy` would pick up.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from laststep import _heap
from laststep._telemetry.workload import HostTimeline, Timeline, Workload

log = logging.getLogger("laststep")

SWITCH_VARIABLE = "LASTSTEP_FIND_STRAGGLERS"
"""The environment variable that turns the search for stragglers off when it is `0` or `false`."""

_FSDP_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_FSDP_WAITS = ("unshard", "wait_for_unshard", "post_backward", "finalize_backward")


def watch(rank: int, world_size: int, current_step: Callable[[], int]) -> Workload | None:
    """Starts timing how long this rank waits for the others in DDP or FSDP, to find stragglers.

    Call it after the first step, when the model has been wrapped. It returns the `Workload` that
    collects the times, or `None` if the feature is off or no DDP or FSDP model spans all ranks.
    """
    if os.environ.get(SWITCH_VARIABLE, "").strip().lower() in ("0", "false", "no", "off"):
        return None
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None
    try:
        return _watch(sys.modules["torch"], rank, world_size, current_step)
    except Exception as error:  # PyTorch promises little of this, and training matters more
        log.warning("stragglers cannot be found with this PyTorch: %s", error)
        return None


def _watch(
    torch: Any, rank: int, world_size: int, current_step: Callable[[], int]
) -> Workload | None:
    ddp = torch.nn.parallel.DistributedDataParallel
    fsdp = getattr(sys.modules.get(_FSDP_MODULE), "FSDPParamGroup", None)
    kinds = [ddp, *ddp.__subclasses__(), *filter(None, [fsdp])]
    found = _heap.referrers(kinds, *kinds)
    wrappers = [each for each in found if issubclass(type(each), ddp) and "reducer" in vars(each)]
    groups = [each for each in found if type(each) is fsdp]
    # In a pipeline, say, ranks do unlike work and wait where we cannot see it.
    sizes = {each.process_group.size() for each in wrappers}
    sizes |= {each.mesh_info.mesh.size() for each in groups}
    if world_size not in sizes:
        return None
    timeline = _timeline(torch, (wrappers or groups)[0].device)
    if timeline is None:
        return None
    workload = Workload(rank, timeline, current_step)
    for wrapper in wrappers:
        _time_reduction(torch, wrapper, workload)
    if any(wrapper.modules_buffers for wrapper in wrappers):
        _time_method(torch, ddp, "_sync_buffers", workload)
    for name in _FSDP_WAITS if groups else ():
        _time_method(torch, fsdp, name, workload)
    return workload


def _timeline(torch: Any, device: Any) -> Timeline | None:
    """Returns a clock for work on `device`, or `None` if it is neither a GPU nor the CPU."""
    if device.type == "cuda":
        return CudaTimeline(torch.cuda, device)
    return HostTimeline() if device.type == "cpu" else None


class CudaTimeline:
    """Measures time on a GPU's stream with CUDA events, as a `Timeline`.

    With NCCL it is the stream that waits for other ranks, so the host's clock would miss the waits.
    """

    def __init__(self, cuda: Any, device: Any) -> None:
        self._cuda, self._device = cuda, device

    def mark(self) -> Any:
        """Records an event on the device's current stream, and returns the event."""
        event = self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self._device))
        return event

    def has_passed(self, mark: Any) -> bool:
        """Returns whether the stream has reached the event."""
        return bool(mark.query())

    def seconds(self, earlier: Any, later: Any) -> float:
        """Returns the GPU's time between two events that it has reached."""
        return float(earlier.elapsed_time(later)) / 1000

    def is_live(self) -> bool:
        """Returns whether the stream runs its work, rather than capturing a CUDA graph."""
        return not self._cuda.is_current_stream_capturing()


def _time_reduction(torch: Any, wrapper: Any, workload: Workload) -> None:
    """Adds hooks that time how long a DDP model, `wrapper`, waits for its gradients' all-reduce.

    DDP waits in an autograd callback at the very end of the backward pass. A gradient hook queues a
    callback that runs just before DDP's and starts the timer. That callback queues a second, which
    runs just after DDP's and stops it.
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback
    is_compiling = torch.compiler.is_compiling

    def on_gradients_ready() -> None:
        workload.begin_wait()
        queue(workload.end_wait)

    def on_gradient(_: Any) -> None:
        if not is_compiling() and workload.is_watching():
            queue(on_gradients_ready)

    # The first gets its gradient last, which matters where a backward pass has others inside it.
    trained = [each for each in wrapper.module.parameters() if each.requires_grad]
    for parameter in trained[:1] + (trained[-1:] if wrapper.find_unused_parameters else []):
        parameter.register_post_accumulate_grad_hook(on_gradient)


def _time_method(torch: Any, owner: Any, name: str, workload: Workload) -> None:
    """Patches a method of DDP or FSDP, so that `workload` counts its time as waiting for others.

    `owner` is the class, and `name` is the method's name.
    """
    method = getattr(owner, name)

    @functools.wraps(method)
    def timed(*arguments: Any, **keywords: Any) -> Any:
        if not workload.is_watching():
            return method(*arguments, **keywords)
        workload.begin_wait()
        try:
            return method(*arguments, **keywords)
        finally:
            workload.end_wait()

    setattr(owner, name, torch.compiler.disable(timed))
