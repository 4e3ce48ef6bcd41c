"""What it costs to ask "save now?" after every step, beside the peers, in one run.

    python -m benchmarks.advance

Four ranks of a real job call each method in a hot loop, all at once. The methods take turns. A
batch lasts long enough to hold its share of the library's background thread.
"""

import argparse
import statistics
import time

from benchmarks import workers

RANKS = 4
BATCH_SECONDS = 0.25
OURS, LOOP = "job.advance()", "an iteration of job.steps()"
JAX, ORBAX, GLOO = "JAX reached_preemption_sync_point", "Orbax should_save", "gloo all_reduce"


class Nothing:
    def save(self, checkpoint):
        pass

    load = save


def methods(folder):
    """Each runs so many steps."""
    import orbax.checkpoint
    from jax.experimental.multihost_utils import reached_preemption_sync_point

    import laststep

    workers.start_jax()
    options = orbax.checkpoint.CheckpointManagerOptions(save_interval_steps=1 << 60)
    manager = orbax.checkpoint.CheckpointManager(folder, options=options)
    job = laststep.join(Nothing())
    loop = iter(job.steps())

    def advance(count):
        for _ in range(count):
            job.advance()

    def iterate(count):
        for _ in zip(loop, range(count - 1), strict=False):  # one step more than numbers
            pass

    def sync_point(count):
        for step in range(count):
            reached_preemption_sync_point(step)

    def should_save(count):
        for step in range(count):
            manager.should_save(step)

    return {OURS: advance, JAX: sync_point, ORBAX: should_save}, iterate


def seconds_a_call(method):
    calls, count, began = 0, 1, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < BATCH_SECONDS:
        method(count)
        calls += count
        count = max(1, calls // 20)
    return elapsed / calls


def rank(tell, folder, rounds):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    flag = torch.zeros(1)
    in_turns, iterate = methods(folder)
    times = {name: [] for name in (OURS, LOOP, JAX, ORBAX, GLOO)}
    for _ in range(rounds):
        for name, method in in_turns.items():
            dist.barrier()
            times[name].append(seconds_a_call(method))
        dist.barrier()
        for _ in range(100):  # call by call, since the median is far below the mean
            began = time.perf_counter()
            dist.all_reduce(flag)
            times[GLOO].append(time.perf_counter() - began)
    for _ in range(rounds):  # last, because `advance` may not be called inside that loop
        dist.barrier()
        times[LOOP].append(seconds_a_call(iterate))
    tell(times)
    dist.barrier()
    time.sleep(workers.PATIENCE_SECONDS)  # dropping the loop would end the job


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    if not 1 <= args.rounds <= 50:
        parser.error("--rounds must be from 1 to 50")
    workers.preload("torch", "jax", "orbax.checkpoint")
    with (
        workers.Job(RANKS) as job,
        workers.Ranks(job.begin_attempt(), rank, job.folder / "orbax", args.rounds) as ranks,
    ):
        times = ranks.receive()
    median = {name: statistics.median(t for own in times for t in own[name]) for name in times[0]}
    print(f"{f'{RANKS} ranks':36}{'µs a call':>12}")
    for name, seconds in median.items():
        print(f"{name:36}{seconds * 1e6:12.2f}")
    print(f"\n{'laststep':36}{'ratio':>8}{'target':>8}")
    for name, peer, target in ("JAX", JAX, 5), ("all-reduce", GLOO, 0.01):
        ratio = median[OURS] / median[peer]
        verdict = "met" if ratio <= target else "MISSED"
        print(f"{f'advance / {name}':36}{ratio:8.2g}{target:8}  {verdict}")
    print(f"{'advance / Orbax':36}{median[OURS] / median[ORBAX]:8.2g}")


if __name__ == "__main__":
    main()
