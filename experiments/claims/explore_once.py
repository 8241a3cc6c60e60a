"""Explore once: one set of covers on the sparse lock with d = 1,024, planned for ten rewards.

Reward h pays 1 for one random action in one reachable live state, at step h. The ablation spends
the same episodes uniformly, and has the same planner.
"""

import torch

from experiments.claims.study import Study, mean_of
from torchlmdp.algorithms import POEM
from torchlmdp.data.sampler import Sampler
from torchlmdp.envs import SparseLock
from torchlmdp.evaluation.monitor import Monitor
from torchlmdp.features import PerAction
from torchlmdp.policies import UniformPolicy

TRIALS = 2000


def run(exploration, dim, horizon, episodes, seed):
    env, generator = SparseLock(dim, horizon, seed=seed), torch.Generator().manual_seed(seed + 1)
    poem = POEM(Monitor(env), PerAction(env.spec.observation), episodes, seed)
    if exploration == "uniform":
        poem.dataset.add(poem.sampler.rollout(UniformPolicy(env.spec), episodes).chunks)
    else:
        poem.explore()
    shares, actions = [], env.spec.num_actions
    for goal, reach in enumerate(env.best_reach()[:, :-1]):
        state = int(torch.multinomial((reach > 0.5).double(), 1, generator=generator))
        action = int(torch.randint(actions, (), generator=generator))
        column = env.true_support()[goal, state * actions + action]

        def reward(observations, actions, step, goal=goal, column=column):
            return observations[torch.arange(len(actions)), actions, column] * (step == goal)

        sampler = Sampler(env, TRIALS, generator)
        chunks = sampler.rollout(poem.plan(reward), TRIALS, stop=goal + 1, keep_from=goal).chunks
        earned = sum(int(reward(chunk.observations, chunk.actions, goal).sum()) for chunk in chunks)
        shares.append(earned / TRIALS / float(reach[state]))
    return {"shares": shares}


def main(arguments=None):
    study = Study("explore_once", __doc__, arguments)
    sizes = (32, 2, 300) if study.quick else (1024, 10, 5000)
    (axes,) = study.panels(1)
    axes.set(xlabel="the step at which the reward is paid", ylabel="share of its optimal return")
    for exploration in "POEM's covers", "uniform":
        runs = [study.measure(run, exploration, *sizes, seed)["shares"] for seed in study.seeds]
        study.plot(axes, exploration, dict(enumerate(map(mean_of, zip(*runs, strict=True)))))
        shares = [share for each in runs for share in each]
        print(f"{exploration}: {sum(x >= 0.95 for x in shares)} of {len(shares)} plans reach 0.95")
    axes.set_ylim(0, 1.1)
    return study.save()


if __name__ == "__main__":
    main()
