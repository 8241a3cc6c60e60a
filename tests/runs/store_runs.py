"""Write the stored files that every later release must still read: python -m tests.runs.store_runs

Once a format is released, its folder under stored/ never changes, so whatever is there is kept.
A new format gets a new folder.
"""

import json
import shutil
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from tests.runs.store_agents import store_agents, store_fits, store_modules
from torchlmdp import features, load_cover, load_policy, train
from torchlmdp.algorithms import Agent
from torchlmdp.cli.build import build_env
from torchlmdp.cli.launch import launch
from torchlmdp.files import FORMAT_VERSION
from torchlmdp.integrations.sb3 import EncoderExtractor, VecEllipticalBonus
from torchlmdp.runs.curves import Curves
from torchlmdp.runs.storage import read_config

STORED = Path(__file__).parent / "stored" / f"format_{FORMAT_VERSION}"
SIZE = "env.horizon=3 env.actions=3 env.live=2"
LOCK = f"env.dim=16 {SIZE}"
RUNS = {
    "poem": f"{LOCK} algo=poem episodes=400",
    "lsvi_ucb": f"{LOCK} algo=lsvi_ucb episodes=60",
    "lsvi_ucb_pp": f"{LOCK} algo=lsvi_ucb_pp episodes=100",
    "sparse_lsvi": f"{LOCK} algo=sparse_lsvi episodes=150",
    "poem_published": f"{LOCK} algo=poem_published episodes=1500",
    "lasso_fqi": f"{LOCK} algo=lasso_fqi episodes=300 algo.explore=0.7",
    "epoch_lasso": f"{LOCK} algo=epoch_lasso episodes=300",
    "olive": f"{LOCK} algo=olive episodes=5000",
    "pcid": "env=pcid_lock env.horizon=2 featurizer=identity algo=pcid episodes=600",
    "discounted_one_hot": "env=gym env.id=FrozenLake-v1 +env.kwargs.is_slippery=false "
    "env.horizon=10 featurizer=one_hot algo=lsvi_discounted episodes=60",
    "discounted_fourier": "env=gym env.id=CartPole-v1 env.horizon=25 featurizer=fourier "
    "featurizer.width=8 algo=lsvi_discounted episodes=30",
    "discounted_learned": "env=gym env.id=CartPole-v1 env.horizon=6 featurizer=mlp "
    "featurizer.width=4 featurizer.hidden=[8] algo=lsvi_discounted episodes=20",
    "sparse_discounted": "+exp=auto env.id=torchlmdp/Cluttered-v0 +env.kwargs.task=FrozenLake-v1 "
    "+env.kwargs.task_kwargs.is_slippery=false +env.kwargs.task_kwargs.desc=[SF,HG] "
    "+env.kwargs.inputs=4 env.horizon=20 episodes=80",
    "grown_lsvi": "env=gym env.id=FrozenLake-v1 +env.kwargs.is_slippery=false env.horizon=20 "
    "+env.kwargs.desc=[SFF,HFG] featurizer=identity algo=grown_lsvi episodes=80",
    "poem_discounted": "env=gym env.id=CartPole-v1 env.horizon=10 featurizer=identity "
    "algo=poem_discounted episodes=4",
    "poem_pooled": "env=gym env.id=FrozenLake-v1 +env.kwargs.is_slippery=false env.horizon=7 "
    "featurizer=identity algo=poem episodes=500",
    "grown": f"env=tree_lock env.bits=5 env.depth=2 {SIZE} featurizer=grown featurizer.width=64 "
    "featurizer.depth=2 algo=poem episodes=900",
    "learned": f"env=noisy_lock env.inputs=6 env.informative=4 env.sigma=0.1 {SIZE} featurizer=mlp "
    "featurizer.width=4 featurizer.hidden=[8] featurizer.penalty=group_lasso "
    "featurizer.strength=0.01 featurizer.updates=100 algo=poem episodes=500",
    "conjunctions": f"env=tree_lock env.bits=5 env.depth=2 {SIZE} featurizer=conjunctions "
    "featurizer.depth=2 algo=poem episodes=600",
}


def store(name, words, scratch):
    log = Curves.log

    def log_and_stop_halfway(curves, progress):
        log(curves, progress)
        if curves.algorithm.sampler.spent >= 0.5:
            signal.raise_signal(signal.SIGINT)

    folder = scratch / name
    with patch.object(Curves, "log", log_and_stop_halfway), suppress(SystemExit):
        words = [*words.split(), "eval_episodes=100", "threads=1", f"hydra.run.dir={folder}"]
        launch(train.main, words)
    assert not (folder / "result.json").exists()
    shutil.copytree(folder, STORED / name / "halfway", ignore=shutil.ignore_patterns(".lock"))

    launch(train.main, [f"resume={folder}", f"hydra.run.dir={scratch / 'unused'}"])
    left_out = shutil.ignore_patterns(".lock", "checkpoint", "events.*", "projector*")
    shutil.copytree(folder, STORED / name / "finished", ignore=left_out)

    env, policy = build_env(read_config(folder)), load_policy(folder)
    observations, played = env.reset(8, torch.Generator().manual_seed(0)), []
    while len(observations) and len(played) < 6:
        generator = torch.Generator().manual_seed(0)
        actions = policy.act(observations, len(played), generator=generator)
        shown = observations if observations.is_floating_point() else observations.int()
        played.append({"observations": shown.tolist(), "actions": actions.tolist()})
        outcome = env.step(actions)
        observations = outcome.observations[~(outcome.terminated | outcome.truncated)]
    (STORED / name / "played.json").write_text(json.dumps(played, separators=(",", ":")))
    if (folder / "covers.pt").exists() and hasattr(env, "latent_states"):
        (STORED / name / "covered.json").write_text(json.dumps(covered(folder)))


def covered(folder):
    """For each step, how often its cover reaches each latent state there."""
    env, generator, shares = build_env(read_config(folder)), torch.Generator().manual_seed(0), []
    for last in range(env.spec.horizon):
        cover = load_cover(folder, last)
        observations, state = env.reset(4000, generator), cover.start(4000, generator)
        for step in range(last):
            actions = cover.act(observations, step, generator=generator, state=state)
            observations = env.step(actions).observations
        counts = env.latent_states().bincount(minlength=env.best_reach().shape[1])
        shares += [count / 4000 for count in counts.tolist()]
    return shares


def store_sb3(folder):
    """Two bonuses and a model, with what the bonuses pay next and the model's values."""
    folder.mkdir(parents=True)
    space, expected = gymnasium.make("MountainCar-v0").observation_space, {}
    options = {
        "episodic": {},
        "global": {"episodic": False, "featurizer": features.Tiles(space, 2, 3)},
    }
    for name, chosen in options.items():
        venv = VecEllipticalBonus(make_vec_env("MountainCar-v0", 1, seed=0), **chosen)
        venv.reset()
        for step in range(300):
            venv.step(np.array([step // 20 % 3]))
        venv.save(folder / f"{name}.pt")
        venv.seed(1)
        venv.reset()
        expected[name] = [venv.step(np.array([2]))[3][0]["intrinsic_reward"] for _ in range(5)]

    gated = features.Gate(features.Identity(space))
    parts = gated, features.Fourier(space, 4), features.MLP(space, width=2, hidden=[4])
    network = {
        "net_arch": [4],
        "features_extractor_class": EncoderExtractor,
        "features_extractor_kwargs": {"encoder": features.concat(*parts)},
    }
    model = PPO("MlpPolicy", "MountainCar-v0", n_steps=64, policy_kwargs=network, seed=0).learn(64)
    # The schedules are pickled functions, and the system's description is this machine's.
    with patch("stable_baselines3.common.save_util.get_system_info", lambda **_: ({}, "")):
        model.save(folder / "model.zip", exclude=["lr_schedule", "clip_range"])
    observations = torch.tensor([[-0.5, 0.0], [0.3, 0.05], [-1.1, -0.02]])
    expected["observations"] = observations.tolist()
    expected["values"] = model.policy.predict_values(observations).flatten().tolist()
    (folder / "expected.json").write_text(json.dumps(expected))


def store_agent(path):
    """An agent that has learned to match a sign, and still waits for one reward."""
    agent = Agent(gymnasium.spaces.Box(-1, 1, (1,)), ["minus", "plus"], horizon=1)
    for name, seen in enumerate(np.random.default_rng(0).uniform(-1, 1, 60)):
        (action,) = agent.act([[seen]], episodes=[name])
        if name != 50:
            agent.observe([(action == "plus") == (seen > 0)], episodes=[name])
    agent.save(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, words in RUNS.items():
            if not (STORED / name).exists():
                store(name, words, Path(scratch))
    if not (STORED / "sb3").exists():
        store_sb3(STORED / "sb3")
    if not (STORED / "agent.pt").exists():
        store_agent(STORED / "agent.pt")
    store_agents(STORED)
    store_fits(STORED)
    store_modules(STORED)
