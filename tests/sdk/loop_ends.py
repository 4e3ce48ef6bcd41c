"""Lets something around `job.steps()` run out or raise, and prints how the job ends. Any Python."""

import contextlib
import gc
import itertools
import json

import laststep
from tests.sdk.loop_exits import Bar, Nothing, bar, delegate

LOOPS = [
    "zip(job.steps(9), data)",
    "zip(data, job.steps(9))",
    "zip(itertools.count(), data, job.steps(9))",
    "enumerate(zip(job.steps(9), data), 1)",
    "enumerate(zip(data, job.steps(9)), 1)",
    "zip(enumerate(job.steps(9)), enumerate(data))",
    "zip(enumerate(data), enumerate(job.steps(9)))",
    "zip(Bar(job.steps(9)), data)",
    "zip(Bar(data), Bar(job.steps(9)))",
    "Bar(zip(job.steps(9), data))",
    "Bar(zip(data, job.steps(9)))",
    "bar(zip(data, job.steps(9)))",
    "delegate(zip(job.steps(9), data))",
    "(pair for pair in zip(data, job.steps(9)))",
]
SLICES = ["itertools.islice(job.steps(9), size)", "Bar(itertools.islice(Bar(job.steps(9)), size))"]
SCRIPT = """
def train(job, data, size, seen):
    with {guard}:
        for _ in {loop}:
            seen["updates"] += 1
    for _ in range(2):
        seen["done"] = job.done
"""
NAMES = {"itertools": itertools, "Bar": Bar, "bar": bar, "delegate": delegate}


def batches(size, fails):
    yield from range(size)
    if fails:
        raise OSError("cannot read")


def ending(loop, size, fails=False, guard="contextlib.suppress(OSError)"):
    """The updates, the job's count, and whether it is done: right after the loop, and later."""
    job, seen = laststep.join(Nothing()), {"updates": 0, "done": False}
    scope = {"contextlib": contextlib, **NAMES}
    exec(SCRIPT.format(loop=loop, guard=guard), scope)
    with contextlib.suppress(OSError):
        scope["train"](job, batches(size, fails), size, seen)
    gc.collect(0)
    return [seen["updates"], job.step, seen["done"], job.done]


if __name__ == "__main__":
    guards = ("contextlib.suppress(OSError)", "contextlib.nullcontext()")
    outcomes = {
        "runs out": {loop: ending(loop, 4) for loop in LOOPS + SLICES},
        "is empty": {loop: ending(loop, 0) for loop in LOOPS},
        "raises": {
            loop: any(any(ending(loop, n, True, guard)[2:]) for guard in guards for n in (0, 4))
            for loop in LOOPS
        },
    }
    print(json.dumps(outcomes))
