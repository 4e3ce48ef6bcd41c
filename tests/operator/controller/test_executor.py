"""The order in which a plan is carried out, and what each failed step means for the others."""

import pytest

from laststep_operator import executor
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.executor import RETRY_SECONDS, Result, StatusNotWritten
from laststep_operator.plan.actions import CreatePod, DeletePod, Plan
from laststep_store.kv.interface import StoreUnavailable
from laststep_store.schema.keys import JobKey
from laststep_store.schema.record_cache import RecordCache

RECORDS = RecordCache(JobKey("team", "gpt"))
ALL_STEPS = ["relay", "status", "events", "token", "2 CreatePod", "1 DeletePod"]


class Recorder(executor.Backend):
    """Lists the steps that it is given. A step in `outcomes` returns or raises that value."""

    def __init__(self, refined=None, **outcomes):
        self.steps, self._refined, self._outcomes = [], refined, outcomes

    def _take(self, step):
        self.steps.append(step)
        if isinstance(outcome := self._outcomes.get(step, True), Exception):
            raise outcome
        return outcome

    async def commit(self, transaction):
        return self._take(transaction.writes[0].key.removeprefix(RECORDS.prefix))

    async def refine(self, plan):
        return self._refined or plan

    async def write_status(self, status):
        self._take("status")

    def record_events(self, events):
        self._take("events")

    async def apply(self, actions, pod_spec):
        self._take(f"{len(actions)} {type(actions[0]).__name__}")
        return Result()


def put(name):
    return RECORDS.transaction().put(name, b"")


def execute(backend):
    """Runs a plan with a step of each kind to its end, without an event loop."""
    actions = [put("token"), CreatePod("a", 0), CreatePod("b", 1), DeletePod("c", "uid")]
    plan = Plan(
        TrainingJobStatus(), relays=[put("relay")], actions=actions, requeue_after_seconds=30
    )
    with pytest.raises(StopIteration) as end:
        executor.execute(plan, backend).send(None)
    return end.value.value


@pytest.mark.parametrize(
    ("outcomes", "steps", "requeue_after"),
    [
        pytest.param({}, ALL_STEPS, 30, id="nothing fails"),
        pytest.param({"relay": False}, ALL_STEPS, RETRY_SECONDS, id="a relay loses a race"),
        pytest.param(
            {"relay": StoreUnavailable("down")}, ALL_STEPS, RETRY_SECONDS, id="a relay fails"
        ),
        pytest.param({"status": StatusNotWritten(2)}, ALL_STEPS[:2], 2, id="the status is refused"),
        pytest.param({"token": False}, ALL_STEPS[:4], RETRY_SECONDS, id="an action loses a race"),
    ],
)
def test_only_a_sign_that_the_plan_is_outdated_ends_it_early(outcomes, steps, requeue_after):
    backend = Recorder(**outcomes)
    assert execute(backend) == Result(requeue_after)
    assert backend.steps == steps


def test_an_action_that_fails_is_raised_after_the_others_are_taken():
    backend = Recorder(token=StoreUnavailable("down"))
    with pytest.raises(StoreUnavailable):
        execute(backend)
    assert backend.steps == ALL_STEPS


def test_a_refined_plan_is_relayed_too_and_replaces_the_rest_of_the_first():
    backend = Recorder(refined=Plan(TrainingJobStatus(), relays=[put("second")]))
    assert execute(backend) == Result()
    assert backend.steps == ["relay", "second", "status", "events"]
