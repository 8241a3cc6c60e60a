"""Rows whose features the package does not have yet. `rows.BUILT` names a group once it does."""

from experiments.scoreboard import peers
from experiments.scoreboard.model import Job, Row, auto, command, laid_out

RETURN = "return", "seconds", "gigabytes"
COVERAGE = "truth", "estimate", "width", "held", "missed", "declined"
CLICKS = "clicks", "clicks_low", "clicks_high", "observed_low", "observed_high", "width_over_ips"
MUJOCO = ("mujoco",)
QUEUES = "env=gym env.id=experiments.tasks:Queues-v0 +env.kwargs.layout={seed} eval_episodes=100"


def control(name, env, steps, seconds, needs=(), peer=None, seeds=3):
    """`peer` has the agent's name, the key of its settings, and its bar."""
    beside = (peers.stable_baselines(*peer[:2], env, steps, peer[2], needs=needs),) if peer else ()
    return Row(name, env, auto(env, needs=needs, steps=steps), RETURN, seconds, seeds, beside)


def bandit(name, task, env, rounds, seconds, clean=None, seeds=5):
    arguments = {"task": f"experiments.tasks:{env}-v0", "rounds": rounds}
    job = Job("measures.agent:bandit", arguments, {"rounds": 30})
    measures = "held_out", "mean_reward", "microseconds"
    return Row(name, task, job, measures, seconds, seeds, (peers.square_cb(env, rounds, clean),))


# fmt: off
PLANNED = {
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
        control("hopper", "Hopper-v5", 100_000, 270, MUJOCO, ("SAC", "mujoco", 2000)),
        control("half_cheetah", "HalfCheetah-v5", 100_000, 400, MUJOCO, seeds=1),
        Row("cluttered_hopper", "Hopper-v5 among 1,000 inputs",
            laid_out("ClutteredHopper", needs=MUJOCO, steps=100_000),
            ("return", "clutter_kept", *RETURN[1:]), 450, seeds=1),
        Row("blended_cartpole", "Blended CartPole", laid_out("BlendedCartPole", steps=30_000),
            RETURN, 60),
        Row("stacked_cartpole", "Stacked CartPole",
            auto("experiments.tasks:StackedCartPole-v0", steps=30_000), RETURN, 60),
        Row("queues", "20 queues", laid_out("Queues", steps=10_000), RETURN, 35),
        Row("queues_linear", "20 queues, by `lsvi_discounted` on `featurizer=identity`",
            command(f"{QUEUES} featurizer=identity algo=lsvi_discounted",
                    "steps=60 env.horizon=10", steps=10_000), RETURN, 15),
        Row("noisy_grid", "MiniGrid-Empty-Random-5x5 in noisy RGB",
            auto("experiments.tasks:NoisyGrid-v0", needs=("minigrid",), steps=10_000), RETURN,
            200, seeds=1),
    ],
    "bandits": [
        bandit("digits", "Digits", "Digits", 3000, 5),
        bandit("digits_long", "Digits, for ten times as long", "Digits", 30_000, 15, seeds=1),
        bandit("wine", "Wine", "Wine", 500, 4),
        bandit("breast_cancer", "Breast cancer", "BreastCancer", 1000, 4),
        bandit("cluttered_digits", "Digits among 1,000 inputs", "ClutteredDigits", 10_000, 25,
               clean="Digits"),
    ],
    "bandit_logs": [
        Row("banded", "The banded log",
            Job("measures.offline:banded", {"rows": 6000}, {"rows": 90}), ("share", "seconds"),
            15, 5, (peers.gradient_boosting(6000),)),
    ],
    "agent_log": [
        Row("interval_agent", "Offers, logged by an `Agent` as it learns",
            Job("measures.agent:judged_on_its_log", {"logs": 100, "size": 1000},
                {"logs": 1, "size": 60}), COVERAGE, 60, seeds=1),
    ],
    "open_bandit": [
        Row(f"open_bandit_{campaign}", f"Open Bandit, {campaign}",
            Job("measures.intervals:open_bandit", {"campaign": campaign, "rows": 10_000},
                {"rows": 1000}, ("obp",)), CLICKS, 8, seeds=1)
        for campaign in ("all", "men", "women")
    ],
}
# fmt: on
