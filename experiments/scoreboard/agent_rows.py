"""The benchmarks of `Agent` as a contextual bandit."""

from experiments.scoreboard import peers
from experiments.scoreboard.model import Job, Row

TIMES = "microseconds", "slowest_call"


def bandit(name, task, env, rounds, seconds, batch=1, clean=None):
    arguments = {"task": f"experiments.tasks:{env}-v0", "rounds": rounds, "batch": batch}
    job = Job("measures.agent:bandit", arguments, {"rounds": 30})
    beside = (peers.square_cb(env, rounds, clean),) if batch == 1 and rounds <= 30_000 else ()
    return Row(name, task, job, ("held_out", "mean_reward", *TIMES), seconds, 5, beside)


def service(world, task, rounds, options):
    """`options` are the best of those that were tried for the peer on development seeds."""
    job = Job("measures.agent:service", {"world": world, "rounds": rounds}, {"rounds": 30})
    peer = peers.tuned_square_cb(world, rounds, f"--squarecb {options}")
    return Row(world, task, job, ("share", "mean_reward", *TIMES), 5, 5, (peer,))


BANDITS = [
    bandit("digits", "Digits", "Digits", 3000, 4),
    bandit("digits_long", "Digits, for longer", "Digits", 30_000, 6),
    bandit("digits_batched", "Digits, in batches of 100", "Digits", 30_000, 4, batch=100),
    bandit("digits_aged", "Digits, for longer still", "Digits", 300_000, 30),
    bandit("wine", "Wine", "Wine", 500, 4),
    bandit("breast_cancer", "Breast cancer", "BreastCancer", 1000, 4),
    bandit(
        "cluttered_digits",
        "Digits among 1,000 inputs",
        "ClutteredDigits",
        10_000,
        10,
        clean="Digits",
    ),
]
SERVICE = [
    service("sudden_change", "A sudden change", 20_000, "-l 2"),
    service("slow_drift", "A slow drift", 20_000, "-l 2"),
    service("rare_clicks", "Rare clicks", 30_000, "--gamma_scale 100 -l 0.02"),
]
