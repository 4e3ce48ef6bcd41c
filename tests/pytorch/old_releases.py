"""Lets FSDP2 run on CPUs under PyTorch 2.6, which supports it only on accelerators.

The CPU's dummy stream gets the methods that it has in later releases, and gloo gets an average.
Gathering weights does not count as a write to them, as in those releases. Importing this module
does nothing under them.
"""

import torch
from torch import distributed


def _with_average(collective):
    def call(tensor=None, *arguments, **options):
        tensor = options.pop("output") if tensor is None else tensor
        if averages := options.get("op") == distributed.ReduceOp.AVG:
            options["op"] = distributed.ReduceOp.SUM
        work = collective(tensor, *arguments, **options)
        if averages:
            tensor /= distributed.get_world_size(options.get("group"))
        return work

    return call


def _unseen_by_autograd(copy):
    return lambda *arguments, out, **options: copy(*arguments, out=[t.data for t in out], **options)


if not hasattr(torch.cpu.Stream, "record_event"):
    torch.cpu.Stream.record_event = lambda stream: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda stream, event: None
    distributed.reduce_scatter_tensor = _with_average(distributed.reduce_scatter_tensor)
    torch.split_with_sizes_copy = _unseen_by_autograd(torch.split_with_sizes_copy)
    distributed.all_reduce = _with_average(distributed.all_reduce)
