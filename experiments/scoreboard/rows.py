"""Every benchmark, by the table of docs/results.md that shows it. The tasks are defined there."""

from experiments.scoreboard import peers
from experiments.scoreboard.action_rows import ACTIONS
from experiments.scoreboard.agent_rows import BANDITS, SERVICE
from experiments.scoreboard.cover_rows import COVERS
from experiments.scoreboard.model import Job, Row, auto, command, laid_out

COST = "seconds", "gigabytes"
RETURN, SHARE = ("return", *COST), ("share", *COST)
AMONG_CLUTTER = "return", "clutter_kept", "steps", *COST
COVERAGE = "truth", "estimate", "width", "held", "missed", "declined"
CLICKS = "clicks", "clicks_low", "clicks_high", "observed_low", "observed_high", "width_over_ips"
MUJOCO = ("mujoco",)
MINIGRID, MINATAR, BSUITE, SEPSIS = ("minigrid",), ("minatar",), ("bsuite",), ("icu-sepsis",)


def cluttered(name, task, env, episodes, seconds, more="", needs=(), **options):
    job = laid_out(f"Cluttered{env}", more, needs=needs, episodes=episodes)
    return Row(name, task, job, AMONG_CLUTTER, seconds, **options)


def grid(name, task, steps, seconds):
    env = f"minigrid:MiniGrid-{task}-v0"
    ppo = peers.stable_baselines("PPO", "minigrid", env, steps, 0.9, needs=MINIGRID)
    job = auto(env, needs=MINIGRID, steps=steps)
    return Row(name, f"MiniGrid-{task}", job, RETURN, seconds, peers=(ppo,))


def preset(name, task, episodes, seconds, measures=RETURN, evaluations=100):
    words, tiny = f"+exp={name} eval_episodes={evaluations}", "episodes=1 env.horizon=16"
    return Row(name, task, command(words, tiny, episodes=episodes), measures, seconds)


def lock(name, task, words, episodes, seconds, tiny="", seeds=3):
    job = command(words, f"episodes=100 env.horizon=2 {tiny}", episodes=episodes)
    return Row(name, task, job, SHARE, seconds, seeds)


def wide_lock(dim, episodes, seconds, seeds):
    task, words = f"Sparse lock, d = {dim:,}", f"+exp=sparse eval_episodes=200 env.dim={dim}"
    return lock(f"d_{dim}", task, words, episodes, seconds, "env.dim=32", seeds)


def data_set(name, task, env, rounds):
    job = laid_out(env, tiny="episodes=30", episodes=rounds)
    return Row(name, task, job, ("held_out", *COST), 10)


def fitted(name, task, function, seconds, tiny, needs=(), **arguments):
    job = Job(f"measures.offline:{function}", arguments, tiny, needs)
    return Row(name, task, job, ("return", "logged", *COST), seconds)


def interval(name, task, function, seconds, size, needs=(), **arguments):
    arguments |= {"logs": 100, "size": size}
    tiny = {"logs": 1, "size": 60} | ({"horizon": 5} if function == "sepsis" else {})
    job = Job(f"measures.intervals:{function}", arguments, tiny, needs)
    return Row(f"interval_{name}", task, job, COVERAGE, seconds, seeds=1)


def many_actions(actions, seconds):
    arguments = {"actions": actions, "steps": 2000}
    job = Job("measures.online:many_actions", arguments, {"actions": 4, "steps": 100})
    task = f"`sparse_discounted` on the drifting target, with {actions} actions"
    return Row(f"actions_{actions}", task, job, RETURN, seconds)


def lasso(name, task, targets, repeats, package):
    arguments = {"size": 2000, "targets": targets, "repeats": repeats}
    job = Job("measures.lasso:solve", arguments, {"size": 30, "targets": 1, "repeats": 1})
    return Row(name, task, job, ("seconds", "digits"), 8, peers=(peers.lasso_solver(package, job),))


def ppo(name, task, bonus):
    arguments = {"steps": 299_008, "bonus": bonus}  # The most whole rollouts within 300,000.
    job = Job("measures.bonus:mountain_car", arguments, {"steps": 8}, ("stable-baselines3",))
    return Row(name, task, job, ("return", "seconds"), 45)


def cluttered_peer(name, settings, env, steps, bar, clean):
    task = f"experiments.tasks:Cluttered{env}-v0"
    return (peers.stable_baselines(name, settings, task, steps, bar, clean),)


def control(name, env, steps, seconds, needs=(), peer=None, seeds=3):
    """`peer` has the agent's name, the key of its settings, its bar, and any easier task."""
    beside = [peers.stable_baselines(*peer[:2], env, steps, *peer[2:], needs=needs)] if peer else []
    return Row(name, env, auto(env, needs=needs, steps=steps), RETURN, seconds, seeds, (*beside,))


def guarded(name, algorithm, kind, dim, episodes):
    arguments = {"algorithm": algorithm, "lock": kind, "dim": dim, "episodes": episodes}
    tiny = {"dim": 64, "episodes": 300 if algorithm == "POEM" else 2}
    job = Job("measures.memory:estimate_and_peak", arguments, tiny)
    task, measures = f"`{algorithm}` on `{kind}({dim})`", ("estimated_megabytes", "added_megabytes")
    return Row(f"memory_{name}", task, job, measures, 15, seeds=1)


QUEUES = "env=gym env.id=experiments.tasks:Queues-v0 +env.kwargs.layout={seed} eval_episodes=100"
THREE_STOCKS = "experiments.tasks:ThreeStocks-v0"
BREAKOUT = "experiments.tasks:Breakout-v0"
DOOR_KEY = "env=gym env.id=minigrid:MiniGrid-DoorKey-5x5-v0 env.horizon=15 featurizer=identity"
BRIEF = "featurizer.updates=2"
PCID = "env=pcid_lock env.noise=gaussian featurizer=softmax algo=poem"

# fmt: off
GROUPS = {
    "clutter": [
        cluttered("cluttered_mountain_car", "MountainCar among 1,000 inputs", "MountainCar", 120,
                  28, peers=cluttered_peer("DQN", "mountain_car", "MountainCar", 17_000, -120,
                                           "MountainCar-v0")),
        cluttered("cluttered_mountain_car_10000", "MountainCar among 10,000 inputs", "MountainCar",
                  120, 60, "+env.kwargs.inputs=10000", seeds=1),
        cluttered("cluttered_cartpole", "CartPole among 1,000 inputs", "CartPole", 240, 65,
                  peers=cluttered_peer("PPO", "cartpole", "CartPole", 90_000, 475, "CartPole-v1")),
        cluttered("cluttered_acrobot", "Acrobot among 1,000 inputs", "Acrobot", 120, 54),
        cluttered("cluttered_target", "The drifting target among 1,000 inputs", "Target", 150, 24),
        cluttered("cluttered_cliff", "CliffWalking among 1,000 bits", "Cliff", 200, 16),
        cluttered("cluttered_lake", "Slippery FrozenLake among 1,000 bits", "Lake", 3000, 65),
        cluttered("cluttered_catch", "Catch among 1,000 slow bits", "Catch", 1000, 33,
                  needs=BSUITE),
    ],
    "agent": [
        Row("auto_cartpole", "CartPole, by `+exp=auto`", auto("CartPole-v1", steps=20_000),
            RETURN, 25),
        Row("agent_cartpole", "CartPole, by `Agent`",
            Job("measures.agent:control", {"task": "CartPole-v1", "steps": 30_000},
                {"steps": 60, "evaluations": 2}), RETURN, 40),
    ],
    "control": [
        control("pendulum", "Pendulum-v1", 4000, 25, peer=("SAC", "pendulum", -200)),
        control("lunar_lander", "LunarLander-v3", 60_000, 130, ("box2d",),
                ("DQN", "lunar_lander", 150)),
        control("hopper", "Hopper-v5", 100_000, 270, MUJOCO,
                ("SAC", "mujoco", 2000, "InvertedDoublePendulum-v5")),
        control("half_cheetah", "HalfCheetah-v5", 100_000, 400, MUJOCO),
        Row("cluttered_hopper", "Hopper-v5 among 1,000 inputs",
            laid_out("ClutteredHopper", needs=MUJOCO, steps=100_000),
            ("return", "clutter_kept", *RETURN[1:]), 450),
        Row("blended_cartpole", "Blended CartPole", laid_out("BlendedCartPole", steps=30_000),
            RETURN, 60),
        Row("stacked_cartpole", "Stacked CartPole",
            auto("experiments.tasks:StackedCartPole-v0", steps=30_000), RETURN, 60),
        Row("queues", "20 queues", laid_out("Queues", steps=10_000), RETURN, 35),
        Row("queues_linear", "20 queues, by `lsvi_discounted` on `featurizer=identity`",
            command(f"{QUEUES} featurizer=identity algo=lsvi_discounted",
                    "steps=60 env.horizon=10", steps=10_000), RETURN, 15),
        Row("cluttered_pendulum", "Pendulum-v1 among 100 inputs",
            laid_out("ClutteredPendulum", steps=12_000), ("return", "clutter_kept", *COST), 20),
        Row("stock", "One stock", auto("experiments.tasks:Stock-v0", steps=10_000), RETURN, 15),
        Row("three_stocks", "Three stocks, with 1,000 listed actions",
            auto(THREE_STOCKS, steps=10_000), RETURN, 25),
        Row("three_stocks_wide", "Three stocks, with 1,331 actions, chosen entry by entry",
            auto(THREE_STOCKS, "+env.kwargs.largest=10", steps=10_000), RETURN, 20),
        Row("noisy_grid", "MiniGrid-Empty-Random-5x5 in noisy RGB",
            auto("experiments.tasks:NoisyGrid-v0", needs=("minigrid",), steps=10_000), RETURN,
            200),
    ],
    "bandits": BANDITS,
    "service": SERVICE,
    "bandit_logs": [
        Row("banded", "The banded log",
            Job("measures.offline:banded", {"rows": 6000}, {"rows": 90}), ("share", "seconds"),
            15, 5, (peers.gradient_boosting(6000),)),
    ],
    "agent_log": [
        Row("interval_agent", "Offers, logged by an `Agent` as it learns",
            Job("measures.agent:judged_on_its_log", {"logs": 100, "size": 1000},
                {"logs": 1, "size": 60}), COVERAGE, 60, seeds=1),
        interval("banners_rare", "Banners at 1% clicks", "banners", 25, 4000, rate=0.01),
        interval("banners", "Banners at 20% clicks", "banners", 20, 4000, rate=0.2),
    ],
    "open_bandit": [
        Row(f"open_bandit_{campaign}", f"Open Bandit, {campaign}",
            Job("measures.intervals:open_bandit", {"campaign": campaign, "rows": 10_000},
                {"rows": 1000}, ("obp",)), CLICKS, 8, seeds=1)
        for campaign in ("all", "men", "women")
    ],
    "gate": [
        Row("gate_in_ppo", "A plain PPO on CartPole with 200 noise inputs",
            Job("measures.gate:cartpole", {"steps": 40_960, "noise": 200}, {"steps": 1024}),
            ("return", "without_gate", "true_kept", "clutter_kept"), 5, seeds=5),
    ],
    "memory": [
        guarded("poem", "POEM", "SparseLock", 4096, 2000),
        guarded("poem_long", "POEM", "SparseLock", 4096, 20_000),
        guarded("poem_dense", "POEM", "SignedLock", 512, 12_000),
        guarded("lsvi_ucb", "LSVIUCB", "SparseLock", 256, 1000),
        guarded("sparse_lsvi", "SparseLSVI", "SparseLock", 4096, 500),
    ],
    "grids": [
        grid("empty_8", "Empty-8x8", 15_000, 20),
        grid("door_key_5", "DoorKey-5x5", 25_000, 35),
        grid("door_key_6", "DoorKey-6x6", 100_000, 90),
        Row("breakout", "MinAtar Breakout", auto(BREAKOUT, needs=MINATAR, steps=100_000), RETURN,
            70, peers=(peers.stable_baselines("DQN", "minatar", BREAKOUT, 100_000, 8,
                                              needs=MINATAR),)),
        Row("poem_door_key", "MiniGrid-DoorKey-5x5 cut at 15 steps, by POEM",
            command(f"{DOOR_KEY} algo=poem eval_episodes=200", "episodes=100 env.horizon=2",
                    MINIGRID, episodes=6000), RETURN, 40),
    ],
    "presets": [
        preset("mountain_car", "MountainCar", 100, 34),
        preset("acrobot", "Acrobot", 100, 45),
        preset("cartpole", "CartPole", 200, 49),
        preset("frozen_lake", "FrozenLake8x8", 2000, 25, SHARE, 1000),
        preset("taxi", "Taxi", 500, 12, SHARE, 1000),
    ],
    "deep_sea": [
        Row(f"deep_sea_{size}", f"DeepSea of size {size}",
            Job("measures.online:deep_sea", {"size": size}, {"size": 4}, BSUITE),
            ("episodes_to_solve", "seconds"), seconds)
        for size, seconds in [(10, 4), (50, 25)]
    ],
    "locks": [
        lock("sparse", "Sparse lock, d = 4,096", "+exp=sparse", 5000, 12, "env.dim=32"),
        lock("sparse_lsvi", "The same, by sparse LSVI", "+exp=sparse_lsvi", 640, 24, "env.dim=32",
             seeds=10),
        lock("signed", "Signed lock, d = 2,048", "+exp=signed", 12_000, 57, "env.dim=32", seeds=1),
        lock("block", "Diabolical lock, H = 100", "+exp=block", 100_000, 200, BRIEF, seeds=1),
        lock("pcid", "PCID's Gaussian lock", PCID, 20_000, 26, BRIEF),
        lock("tree", "Tree lock, 16 bits", "+exp=tree", 20_000, 54, "env.bits=6", seeds=1),
        lock("learned", "Noisy-input lock, by `mlp` with the group penalty", "+exp=learned",
             15_000, 74, BRIEF),
        lock("pixels", "Image lock, by `cnn`", "+exp=pixels", 30_000, 276, BRIEF, seeds=1),
    ],
    "scaling": [
        wide_lock(8192, 2000, 8, seeds=3),
        wide_lock(65_536, 2000, 24, seeds=3),
        wide_lock(262_144, 3000, 116, seeds=1),
    ],
    "data_sets": [
        data_set("auto_digits", "Digits", "Digits", 3000),
        data_set("auto_wine", "Wine", "Wine", 500),
        data_set("auto_breast_cancer", "Breast cancer", "BreastCancer", 1000),
    ],
    "logs": [
        fitted("log_lake", "Slippery FrozenLake among 1,000 inputs", "lake", 15,
               {"episodes": 20, "inputs": 4}, episodes=1000, inputs=1000),
        fitted("log_sepsis", "ICU-Sepsis, as state indicators", "sepsis", 12,
               {"episodes": 60, "horizon": 5}, SEPSIS, episodes=17_000, horizon=500),
        fitted("log_actions", "One step, 10 inputs and 1,000 actions", "many_actions", 15,
               {"rows": 200, "actions": 4}, rows=10_000, actions=1000),
    ],
    "intervals": [
        interval("lake", "FrozenLake, on state indicators", "lake", 30, 1000, poor=False),
        interval("low_rank", "The low-rank MDP, on its features", "low_rank", 15, 500, poor=False),
        interval("sepsis", "ICU-Sepsis, the best frequent actions, on state indicators", "sepsis",
                 100, 17_000, SEPSIS, optimal=False, poor=False),
        interval("sepsis_optimal", "ICU-Sepsis, the optimal policy, on state indicators", "sepsis",
                 100, 17_000, SEPSIS, optimal=True, poor=False),
        interval("lake_poor", "FrozenLake, on its row and column", "lake", 30, 1000, poor=True),
        interval("low_rank_poor", "The low-rank MDP, on two of its features", "low_rank", 15, 500,
                 poor=True),
        interval("sepsis_poor", "ICU-Sepsis, the optimal policy, on the vital signs", "sepsis",
                 150, 17_000, SEPSIS, optimal=True, poor=True),
        interval("stripes", "Stripes, with propensities", "stripes", 8, 1000),
        interval("band", "The band, one step, with propensities", "band", 8, 4000, horizon=1,
                 propensities=True),
        interval("band_unlogged", "The band, one step, without propensities", "band", 8, 4000,
                 horizon=1, propensities=False),
        interval("band_long", "The band, 20 steps", "band", 20, 600, horizon=20,
                 propensities="half"),
        interval("confounded", "Six stripes, on a line, without propensities", "confounded", 8,
                 2000),
        interval("joint", "A fit's own estimate, where two entries pay together", "joint", 40,
                 4000),
    ],
    "covers": COVERS,
    "actions": ACTIONS,
    "speed": [
        Row("replanning", "LSVI-UCB on a linear MDP, d = 256, planning after every episode",
            Job("measures.online:replanning", {"episodes": 200, "dim": 256},
                {"episodes": 4, "dim": 8}), SHARE, 12, peers=(peers.rlberry(200, 256),)),
        many_actions(20, 10),
        many_actions(200, 20),
    ],
    "lasso": [
        lasso("lasso_many", "The Lasso with 2,000 targets", 2000, 3, "scikit-learn"),
        lasso("lasso_one", "The Lasso with one target", 1, 21, "celer"),
    ],
    "bonus": [
        ppo("ppo_bonus", "With `VecEllipticalBonus`", bonus=True),
        ppo("ppo_normalized", "With `VecNormalize`", bonus=False),
    ],
}
# fmt: on
