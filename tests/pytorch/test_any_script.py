"""Any mix of habits, mesh and interruptions ends as the same script does in plain PyTorch."""

import math
import os

import pytest

from tests.pytorch.attempts import Attempts
from tests.pytorch.composed import HABITS, LOOPS, MESHES, RATES, Plan, script
from tests.pytorch.ranks import run_ranks, same

IN_THE_GATE = len(MESHES)
SEEDS = range(int(os.environ.get("LASTSTEP_SCRIPT_SEEDS", len(MESHES) * len(LOOPS))))


def plain_and_interrupted(folder, plan):
    plain, attempts = script(None, plan), Attempts(folder)
    interrupted = attempts.finish(script, plan, preempt_at=plan.preempt_at)
    return plain, interrupted, attempts.edits + attempts.differences


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= IN_THE_GATE)) for n in SEEDS]
)
def test_an_interrupted_script_ends_as_plain_pytorch_does(tmp_path, seed):
    plan = Plan.of(seed)
    ranks = math.prod(MESHES[plan.mesh].values())
    for plain, interrupted, findings in run_ranks(ranks, plain_and_interrupted, tmp_path, plan):
        assert interrupted[2:] == plain[2:], plan
        assert same(interrupted, plain), plan
        assert findings == [], plan


def test_the_seeds_cover_every_habit_and_every_loop_on_every_mesh():
    plans = [Plan.of(seed) for seed in range(len(MESHES) * len(LOOPS))]
    assert len({(each.mesh, each.loop) for each in plans}) == len(MESHES) * len(LOOPS)
    assert {habit for each in plans for habit in each.habits} == set(HABITS)
    assert {each.rate for each in plans} == set(RATES)
