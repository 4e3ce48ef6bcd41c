"""A script without a framework. With the argument `forgetful`, it does not restore its position."""

import json
import random
import sys

import laststep
from laststep._resume_check.recorder import saw_batch


class State:
    position = 0

    def save(self, checkpoint):
        saved = [self.position, random.getstate()]
        (checkpoint.directory / "state.json").write_text(json.dumps(saved))

    def load(self, checkpoint):
        text = (checkpoint.directory / "state.json").read_text()
        position, (version, words, gauss) = json.loads(text)
        random.setstate((version, tuple(words), gauss))
        if sys.argv[1] != "forgetful":
            self.position = position


state = State()
job = laststep.join(state)
for _ in job.steps(9):
    saw_batch([state.position, random.random()])
    state.position += 1
