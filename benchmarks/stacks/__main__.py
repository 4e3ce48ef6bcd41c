"""Measures, for each training stack, laststep's cost in a calm run and the stall of its saves.

    python -m benchmarks.stacks [NAME...]

Each stack trains twice as one rank, which leaves a core for what runs in the background: once with
its own saves, and once under `laststep run`, with saves at the same steps. Steps are timed inside
the runs. The calm ones are the second half of those between two saves. A stall is by how much the
step of a save and the next one exceed two calm steps. The stacks' own saves do not fsync, and
laststep's do. The stacks come from `make test-all`.
"""

import argparse
import contextlib
import io
import itertools
import json
import statistics
import tempfile
from pathlib import Path

from tests.frameworks.examples import run_example
from tests.stacks.environments import stack_variables
from tests.stacks.rank_processes import run_ranks

STACKS = {
    "deepspeed-zero1": ["deepspeed"],
    "deepspeed-zero3": ["deepspeed"],
    "accelerate": [],
    "transformers": [],
    "trainer_fsdp": [],
    "trl": ["trl"],
    "lightning": [],
}
"""The environments that each stack needs beyond `.venv`."""
ATTACHED = ("transformers", "trainer_fsdp", "trl", "lightning")
CALM_TARGET, STALL_TARGET = 1.02, 1 / 3


def step_and_stall(starts, every):
    """Returns the median seconds of a calm step and of a save's stall, from the steps' starts."""
    lengths = [after - before for before, after in itertools.pairwise(starts)]
    step = statistics.median(x for n, x in enumerate(lengths) if every / 2 <= n % every < every - 1)
    saves = range(every - 1, len(lengths) - 1, every)
    return step, statistics.median(lengths[n] + lengths[n + 1] - 2 * step for n in saves)


def run(name, args, with_laststep):
    """Trains once, and returns `step_and_stall` of that run."""
    variables = stack_variables(*STACKS[name]) if STACKS[name] else {}
    variables |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory(dir=args.dir) as scratch:
        folder, steps = Path(scratch), args.saves * args.every + 2
        script = ["-m", "benchmarks.stacks.trainers", name, folder, steps, args.width]
        if with_laststep:
            spec = {"workers": 1, "ranksPerWorker": 1, "attach": name in ATTACHED, "maxFailures": 0}
            spec["checkpoint"] = {"everySteps": args.every}
            with _quiet():
                run_example(
                    "torchrun", folder, command=["python", *script], spec=spec, env=variables
                )
        else:
            run_ranks([*script, args.every], 1, variables)
        return step_and_stall(json.loads((folder / "starts.json").read_text()), args.every)


@contextlib.contextmanager
def _quiet():
    """Holds back what the block prints, unless it fails."""
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            yield
    except BaseException:
        print(printed.getvalue())
        raise


def measure(name, args):
    """Returns the step and the stall with laststep, and then without it, over all rounds."""
    results = {True: [], False: []}
    for number in range(args.rounds):
        for with_laststep in (True, False) if number % 2 else (False, True):
            results[with_laststep].append(run(name, args, with_laststep))
    return [map(statistics.median, zip(*results[each], strict=True)) for each in (True, False)]


def cells(ours, theirs, target):
    verdict = "met" if ours <= target * theirs else "MISSED"
    return f"{1000 * ours:10.1f}{1000 * theirs:9.1f}{ours / theirs:7.3f} {verdict:6}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(STACKS)}")
    parser.add_argument("--width", type=int, default=1024, help="1024 gives 100 MB of state")
    parser.add_argument("--every", type=int, default=12, help="steps from one save to the next")
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=1, help="more of them lessen the noise")
    parser.add_argument("--dir", help="where the checkpoints go")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in STACKS]:
        parser.error(f"there is no stack {unknown[0]}; there are {', '.join(STACKS)}")
    if args.every < 4 or min(args.saves, args.rounds) < 1:
        parser.error("--every must be at least 4, and --saves and --rounds at least 1")
    print(f"{'':18}{f'calm step, ms (at most {CALM_TARGET})':33}stall, ms (at most 1/3)")
    print(f"{'':16}" + f"{'laststep':>10}{'without':>9}{'ratio':>7}{'':7}" * 2)
    for name in args.names or STACKS:
        (step, stall), (own_step, own_stall) = measure(name, args)
        row = cells(step, own_step, CALM_TARGET) + cells(stall, own_stall, STALL_TARGET)
        print(f"{name:16}{row}", flush=True)


if __name__ == "__main__":
    main()
