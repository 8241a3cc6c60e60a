"""Reachability can be dropped: POEM stays near the optimum as states become ever rarer."""

import torch
from gymnasium.spaces import MultiBinary

from experiments.claims.study import Study, log_axes
from torchlmdp.algorithms import POEM
from torchlmdp.envs.latent import LatentEnvironment
from torchlmdp.envs.tabular import TabularModel
from torchlmdp.evaluation import mean_return
from torchlmdp.evaluation.monitor import Monitor
from torchlmdp.features import PerAction

MAIN, SIDE, DEAD = range(3)
ACTIONS, HORIZON, NOISE, DOOR_STEP = 4, 6, 244, 2


class SideRoad(LatentEnvironment):
    """A lock with a door, at step 2, that opens on a side road with probability `chance`.

    The main road's end pays `main_prize` and the side road's 1. Each of the three places stands for
    `copies` states, which are equally likely. A state's features are the indicators of its place
    and action, and noise bits that are fixed for that state.
    """

    def __init__(self, chance, main_prize, copies, seed):
        generator = torch.Generator().manual_seed(seed)
        transitions = torch.zeros(HORIZON, 3, ACTIONS, 3, dtype=torch.float64)
        transitions[..., DEAD] = 1
        for step in range(HORIZON):
            on_main, on_side, door = torch.randperm(ACTIONS, generator=generator)[:3].tolist()
            transitions[step, MAIN, on_main], transitions[step, SIDE, on_side] = torch.eye(3)[:2]
            if step == DOOR_STEP:
                transitions[step, MAIN, door] = torch.tensor([0, chance, 1 - chance])
        rewards = torch.zeros(HORIZON, 3, ACTIONS, dtype=torch.float64)
        rewards[-1, MAIN, on_main], rewards[-1, SIDE, on_side] = main_prize, 1
        model = TabularModel(transitions, rewards, torch.eye(3)[MAIN].double())
        super().__init__(model, MultiBinary([ACTIONS, 3 * ACTIONS + NOISE]))
        self._noise = torch.rand(3, copies, ACTIONS, NOISE, generator=generator) < 0.25

    def _emit(self, states, step):
        copies = torch.randint(self._noise.shape[1], states.shape, generator=self._generator)
        true = torch.eye(3 * ACTIONS).bool().view(3, ACTIONS, -1)[states]
        return torch.cat([true, self._noise[states, copies]], -1).to(torch.int8)


def run(chance, main_prize, copies, episodes, seed):
    env = SideRoad(chance, main_prize, copies, seed)
    policy = POEM(Monitor(env), PerAction(env.spec.observation), episodes, seed).learn()
    return {"share": mean_return(env, policy, 500, seed + 1_000_003) / env.optimal_return()}


def main(arguments=None):
    study = Study("reachability", __doc__, arguments, seeds=10)
    probabilities, sizes, episodes = (
        (1, 0.3, 0.1, 0.03, 0.01, 0.001),
        (1, 10, 100, 1000, 10_000),
        3000,
    )
    if study.quick:
        probabilities, sizes, episodes = (1,), (10,), 400
    left, right = study.panels(2)
    log_axes(
        left,
        "A rare road",
        "chance that the door opens",
        "share of optimal",
        probabilities,
        "linear",
    )
    for label, prize in {"the main road pays 0.5": 0.5, "only the rare road pays": 0}.items():
        shares = {
            each: study.mean("share", run, each, prize, 100, episodes) for each in probabilities
        }
        study.plot(left, label, shares)
    log_axes(
        right,
        "Many rare states",
        "states that share a chance of 0.3",
        "share of optimal",
        sizes,
        "linear",
    )
    study.plot(
        right,
        "only they pay",
        {each: study.mean("share", run, 0.3, 0, each, episodes) for each in sizes},
    )
    return study.save()


if __name__ == "__main__":
    main()
