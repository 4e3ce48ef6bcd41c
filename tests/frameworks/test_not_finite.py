"""Each framework's adapter marks the saves whose trained weights hold NaN or infinity."""

import math

import jax.numpy as jnp
import lightning
import numpy as np
import optax
import pytest
import torch
import transformers

from tests.frameworks import trainers
from tests.frameworks.jax_runs import Runs
from tests.frameworks.lightning_fits import Fits, Net


def with_infinities(model):
    model.register_buffer("mask", torch.full((2,), -math.inf))
    model.transitions = torch.nn.Parameter(torch.tensor([0, -math.inf]))
    return model


def test_the_trainer_marks_the_saves_from_the_step_that_diverged(tmp_path):
    class Diverge(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.body.weight.data[0, 0] = math.inf

    def build():
        model = lambda: with_infinities(trainers.Small())  # noqa: E731
        return trainers.build(tmp_path / "output", model=model, callbacks=[Diverge], max_steps=2)

    jobs = trainers.Jobs(tmp_path)
    saves = jobs(build()).saves
    assert [save.not_finite for save in saves] == [[], ["body.weight"], ["body.weight"]]
    assert jobs(build(), saves[1]).saves[-1].not_finite == ["body.weight"]


def test_lightning_marks_the_saves_from_the_step_that_diverged(tmp_path):
    class Diverge(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 2:
                module.head.bias.data[0] = math.inf

    def script():
        return {"model": with_infinities(Net()), "callbacks": [Diverge()], "max_steps": 2}

    fits = Fits(tmp_path)
    saves = fits.in_job(script).saves
    assert [save.not_finite for save in saves] == [[], ["head.bias"], ["head.bias"]]
    assert fits.in_job(script, saves[1]).saves[-1].not_finite == ["head.bias"]


@pytest.mark.parametrize("managed", [False, True])
def test_jax_marks_weights_and_moments_and_nothing_else(tmp_path, managed):
    def tree():
        net = {"kernel": jnp.ones((300, 300)), "transitions": jnp.array([0, -jnp.inf])}
        others = {"grads": net, "loss": jnp.float32(0), "log_probs": jnp.zeros(7)}
        return {"net": net, "adam": optax.adam(1).init(net), **others}

    def changed(state, step, **leaves):
        state.value = state.value | leaves
        return runs.save(state, step)

    runs = Runs(tmp_path, managed)
    state = runs.join(tree())
    net, (adam, rest) = state.value["net"], state.value["adam"]
    bad = net | {"kernel": net["kernel"].at[7, 9].set(jnp.nan)}
    good = changed(state, 1, grads=bad, loss=jnp.float32("nan"), log_probs=jnp.log(jnp.zeros(7)))
    assert good.not_finite == []
    state = runs.join(tree(), good)
    assert changed(state, 2, net=bad).not_finite == ["net/kernel"]
    overflow = adam._replace(nu=adam.nu | {"transitions": jnp.array([jnp.inf, 0])})
    marked = changed(state, 3, net=net, adam=(overflow, rest))
    assert marked.not_finite == ["adam/0/nu/transitions"]


def test_jax_checks_a_tree_whose_names_say_nothing(tmp_path):
    runs = Runs(tmp_path)
    state = runs.join([np.zeros(3), jnp.zeros(2, jnp.bfloat16)])
    assert runs.save(state).not_finite == []
    state.value = [state.value[0], state.value[1] - jnp.inf]
    assert runs.save(state).not_finite == ["1"]
