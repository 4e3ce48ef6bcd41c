"""`trainer.py FOLDER` trains without a framework, as FOLDER/options.json says, and keeps a journal.

A rank's state is a digest of every step that it has taken, and of the `salt` that it took it with.
"""

import hashlib
import json
import os
import re
import sys
import time
import zlib
from pathlib import Path

import laststep


def note(event, **details):
    with Path(sys.argv[1], f"journal-{os.environ['RANK']}").open("a") as journal:
        journal.write(json.dumps({"event": event, **details}) + "\n")


def advanced(state, rank, steps, salt=""):
    for step in steps:
        state = hashlib.sha256(f"{state} {rank} {step} {salt}".encode()).hexdigest()
    return state


def names_in(directory):
    return sorted(str(p.relative_to(directory)) for p in directory.rglob("*") if p.is_file())


def saves_in(tier):
    """Returns the steps of the saves of which a folder holds anything, such as a shard."""
    return sorted({int(re.search(r"step-(\d+)", path.name)[1]) for path in tier.glob("*step-0*")})


def objects_of(checkpoint):
    from obstore.store import from_url

    return from_url(checkpoint.url)


class Model:
    def __init__(self, options):
        self.state = ""
        self._options = options

    def save(self, checkpoint):
        name, data = f"state-{checkpoint.rank}", self.state.encode()
        path = checkpoint.directory / name
        note("saved", step=checkpoint.step, beside=len(saves_in(path.parent.parent)))
        if self._options.get("direct"):
            objects_of(checkpoint).put(name, data)
            return
        path.write_bytes(data)
        if self._options.get("private"):
            checkpoint.declare(path, len(data), zlib.crc32(data), private=True)
        if self._options.get("clash"):
            (checkpoint.directory / "config.json").write_bytes(data)
        if checkpoint.rank == 0:
            for extra, text in self._options.get("files", {}).items():
                (checkpoint.directory / extra).parent.mkdir(parents=True, exist_ok=True)
                (checkpoint.directory / extra).write_text(text)

    def load(self, checkpoint):
        note("loaded", step=checkpoint.step, files=names_in(checkpoint.directory))
        name = f"state-{checkpoint.rank}"
        if self._options.get("direct"):
            self.state = bytes(objects_of(checkpoint).get(name).bytes()).decode()
        else:
            self.state = (checkpoint.directory / name).read_text()
        for extra, text in self._options.get("files", {}).items():
            assert (checkpoint.directory / extra).read_text() == text


def main():
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    options = json.loads((folder / "options.json").read_text())

    model = Model(options)
    job = laststep.join(model)
    url = job.checkpoint and job.checkpoint.url
    note("joined", step=job.step, url=url, train_state=job.train_state.state_dict())
    for step in job.steps(options["steps"]):
        if step == options.get("hold_at"):
            note("held")
            while not (folder / "go").exists():
                time.sleep(0.02)
        model.state = advanced(model.state, rank, [step], options.get("salt", ""))
        job.train_state.consumed_train_samples += 8
        job.train_state.floating_point_operations_so_far += 1e20
        job.train_state.do_train = True
        if (loss := options.get("losses", {}).get(str(step + 1))) is not None:
            job.save({"loss": loss}, only_if_best=options.get("only_if_best", False))
    if options.get("best") and (best := job.best):
        states = [(best.directory / f"state-{r}").read_text() for r in range(job.world_size)]
        note("best", step=best.step, states=states)
    note("finished", step=job.step, state=model.state, train_state=job.train_state.state_dict())


if __name__ == "__main__":
    main()
