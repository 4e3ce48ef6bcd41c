"""A script that keeps what its argument names in a local variable, where no state can save it."""

import json
import random
import sys
import time

import laststep
from laststep._resume_check import findings


class State:
    total = 0.0

    def save(self, checkpoint):
        saved = [self.total, random.getstate()]
        (checkpoint.directory / "state.json").write_text(json.dumps(saved))

    def load(self, checkpoint):
        text = (checkpoint.directory / "state.json").read_text()
        self.total, (version, words, gauss) = json.loads(text)
        random.setstate((version, tuple(words), gauss))
        if sys.argv[1] == "finding":
            findings.note_difference("total", checkpoint.step, "it is another")


def numbers():
    yield from range(12)


def train(habit):
    random.seed(0)
    state, batch = State(), random.random() if habit == "fetch ahead" else None
    job = laststep.join(state)
    count, average, logged, _since_start = 0, 0.0, 0.0, 0
    for step, i in zip(job.steps(12), numbers(), strict=False):
        rate = 1 / (1 + {"counter": count, "generator": i}.get(habit, step))
        state.total += rate * (batch or 1)
        job.report(loss=state.total)
        if habit == "fetch ahead":
            batch = random.random()
        if habit == "average":  # which nothing else depends on
            average = 0.9 * average + 0.1 * state.total
        if step == 3:
            logged = time.time()
        count += habit == "counter"
        _since_start += rate
    print(average, logged)


train(sys.argv[1])
