"""A script without a framework. Its argument picks a flaw."""

import json
import random
import sys
import time

import laststep

flaw = sys.argv[1]
if flaw != "unseeded":
    random.seed(0)


class State:
    value = _hidden = 0.0

    def save(self, checkpoint):
        saved = [self.value, self._hidden, random.getstate()]
        (checkpoint.directory / "state.json").write_text(json.dumps(saved))
        if flaw == "timestamp":
            (checkpoint.directory / "when").write_text(str(time.time()))

    def load(self, checkpoint):
        text = (checkpoint.directory / "state.json").read_text()
        self.value, hidden, (version, words, gauss) = json.loads(text)
        if flaw != "hidden":
            self._hidden = hidden
        if flaw != "rng":
            random.setstate((version, tuple(words), gauss))


state = State()
if flaw != "absent":
    job = laststep.join(state)
    for _ in job.steps(3 if flaw == "short" else 12):
        state.value += random.random()
        state._hidden += 1
        job.report(loss=state.value)
