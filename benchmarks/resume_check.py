"""What the check of repeated steps costs a rank and its sidecar, as a share of a 100 ms step.

    python -m benchmarks.resume_check

The same loop runs with and without the check, by turns, and the cost is the difference in CPU time.
The batch has its real size, and the model is tiny, so that the difference stands out. Each new
record is encoded, validated and compared, as the rank's link and the sidecar would do it.
"""

import argparse
import statistics
import time

import numpy
import torch

from laststep._adapters.base import Adapter
from laststep._resume_check import recorder
from laststep._runtime.session import RankSession
from laststep_common.protocol import codec
from laststep_common.protocol.messages import RankOrders, RankStatus, Save
from laststep_sidecar.worker import repeats, validation

STEP_SECONDS = 0.1
TARGET = 0.01
STEPS = 600
SAVE_INTERVALS = (600, 50, 5, 1)


class Model(Adapter, torch.nn.Module):
    def __init__(self):
        torch.nn.Module.__init__(self)
        self.scale = torch.nn.Parameter(torch.ones(1))
        self.optimizer = torch.optim.SGD(self.parameters())

    def forward(self, inputs):
        return self.scale

    def optimizers(self):
        return [self.optimizer]


class Connected(RankSession):
    """Does the work of the link's thread and of the sidecar at once, where it can be timed."""

    alone = False

    def publish_series(self, series):
        if series != self._series:
            self._series = series
            status = validation.parse(RankStatus, codec.encode(self._status()))
            for each in status.series[:1]:
                list(repeats.compare(each, each))


def cpu_seconds_a_step(batch, save_interval, checked):
    model, member = Model(), Connected(0)
    member.rank.apply_orders(RankOrders(gate="open", directory="checkpoints"))
    check = recorder.ResumeCheck(model, member)
    if checked:
        check.joined(None)
    began = time.process_time()
    for step in range(STEPS):
        if checked and step % save_interval == 0:
            check.saved(Save(step, step, "periodic"))
        if checked:
            recorder.saw_batch(batch)
        torch.rand(1), numpy.random.rand()
        model(batch[0])
        if step + 1 >= check.next_step:
            check.stepped(step + 1)
        member.rank.count_step()
    seconds = time.process_time() - began
    check.saved(Save(STEPS, STEPS, "final", end="total"))
    return seconds / STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not 1 <= args.rounds <= 50:
        parser.error("--rounds must be from 1 to 50")
    torch.set_num_threads(1)
    batches = {
        "8 x 4096 tokens": [torch.randint(50_000, (8, 4096)) for _ in range(3)],
        "256 images": [torch.rand(256, 3, 224, 224), torch.randint(1000, (256,))],
    }
    print(f"{'batch':20}{'steps a save':>14}{'µs a step':>12}{'of 100 ms':>12}{'target':>8}")
    for name, batch in batches.items():
        for interval in SAVE_INTERVALS:
            cost = statistics.median(
                cpu_seconds_a_step(batch, interval, True)
                - cpu_seconds_a_step(batch, interval, False)
                for _ in range(args.rounds)
            )
            share = cost / STEP_SECONDS
            verdict = "met" if share <= TARGET else "MISSED"
            print(f"{name:20}{interval:14}{cost * 1e6:12.1f}{share:12.3%}{TARGET:8.0%}  {verdict}")


if __name__ == "__main__":
    main()
