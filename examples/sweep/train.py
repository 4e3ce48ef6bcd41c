"""One trial of a sweep: fits a noisy line by SGD, in plain Python."""

import argparse
import json
import random

import laststep

EPOCH = 20

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, required=True)
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

noise = random.Random(0)
points = [(x, 3 * x - 1 + noise.gauss(0, 0.3)) for x in (noise.gauss(0, 1) for _ in range(60))]
training, validation = points[:EPOCH], points[EPOCH:]


class Line:
    """The model, a straight line, with the `save` and `load` methods that laststep calls."""

    slope = intercept = updates = 0

    def error(self, x, y):
        return self.slope * x + self.intercept - y

    def save(self, checkpoint):
        (checkpoint.directory / "line.json").write_text(json.dumps(vars(self)))

    def load(self, checkpoint):
        vars(self).update(json.loads((checkpoint.directory / "line.json").read_text()))


line = Line()
job = laststep.join(line)
for step in job.steps(args.steps):
    x, y = random.Random(step // EPOCH).sample(training, EPOCH)[step % EPOCH]
    error = line.error(x, y)
    line.slope -= args.lr * error * x
    line.intercept -= args.lr * error
    line.updates += 1
    if (step + 1) % EPOCH == 0:
        loss = sum(line.error(*point) ** 2 for point in validation) / len(validation)
        print(f"step {step + 1}: val_loss {loss}")
        job.report(val_loss=loss)
        job.save({"val_loss": loss})

print(f"line: {json.dumps(vars(line), sort_keys=True)}")
