"""The steps at which a drill kills workers."""

import itertools

from laststep_cli.drill import faults
from laststep_cli.local.disruptions import Kind
from laststep_operator.api.job import TrainingJob
from tests.operator.api.jobs import manifest


def test_every_kill_follows_a_save_and_leaves_a_step_to_train():
    spec = TrainingJob.model_validate(manifest({})).spec
    lengths = range(faults.least_steps(Kind.KILL), 70)
    for first, length in itertools.product(range(30), lengths):
        planned = faults.choose(Kind.KILL, spec, first, first + length)
        kills = [each.step for each in planned.disruptions]
        saves = [step - step % planned.every_steps for step in kills]

        assert len(kills) == 2 if length >= 9 else kills
        assert first < saves[0]
        assert kills[-1] < first + length
        assert planned.frequent_steps == [step + 1 for step in saves] == [k - 1 for k in kills]
        assert all((late - early) % 2 for early, late in itertools.pairwise(saves))
