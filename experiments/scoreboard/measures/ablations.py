"""Learned features, each time with one of their parts switched off."""

from contextlib import nullcontext
from unittest.mock import patch

from experiments.common import EVALUATION_SEED
from experiments.tasks.control import cluttered
from torchlmdp.algorithms import auto
from torchlmdp.envs import GymEnvironment
from torchlmdp.evaluation import mean_return
from torchlmdp.representation.learned import LearnedFeatures
from torchlmdp.representation.network import InputNetwork
from torchlmdp.training import values


def _trained_head_alone():
    """The ridge still gives the bonus, but its solution stays at the trained weights."""
    regressor = LearnedFeatures.regressor

    def pinned(self, dataset, step):
        ridge = regressor(self, dataset, step)
        ridge.solve = lambda sums, start=None: ridge.prior
        return ridge

    return patch.object(LearnedFeatures, "regressor", pinned)


SWITCHES = {
    "nothing": nullcontext,
    "closed_form": _trained_head_alone,
    "prediction": lambda: patch.object(values, "_OUTCOME_WEIGHT", 0.0),
    "penalty": lambda: patch.object(InputNetwork, "doubt", lambda *_: None),
}


def without(seed, part, task, steps, inputs, evaluations=50):
    """`auto` on `task` among any few clutter inputs, which selection leaves to the penalty."""
    env = GymEnvironment((lambda: cluttered(task, layout=seed, inputs=inputs)) if inputs else task)
    with SWITCHES[part]():
        policy = auto(env, steps=steps, seed=seed).learn()
    return {"return": mean_return(env, policy, evaluations, EVALUATION_SEED + seed)}
