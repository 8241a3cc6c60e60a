"""Other libraries on the scoreboard's tasks. This file describes them, and imports none."""

from experiments.scoreboard.model import Job, Peer


def stable_baselines(name, settings, task, steps, bar, easier=None, needs=()):
    """An entry of `sb3.SETTINGS`. Its set-up is checked on `task`, or on any `easier` one."""
    needs = ("stable-baselines3", *needs)
    arguments = {
        "settings": settings,
        "task": task,
        "steps": steps,
        "laid_out": "Cluttered" in task,
    }
    tiny = {"steps": 0, "evaluations": 1}
    checked = {"settings": settings, "task": easier or task, "bar": bar}
    return Peer(
        f"Stable-Baselines3's {name}",
        Job("peers.sb3:learn", arguments, tiny, needs),
        "return",
        bar,
        Job("peers.sb3:solve", checked, tiny, needs),
    )


def square_cb(task, rounds, clean=None):
    def job(name):
        arguments = {"task": f"experiments.tasks:{name}-v0", "rounds": rounds}
        return Job("peers.vw:square_cb", arguments, {"rounds": 10}, ("vowpalwabbit",))

    return Peer("Vowpal Wabbit's SquareCB", job(task), "held_out", 0.9, clean and job(clean))


def tuned_square_cb(world, rounds, options):
    arguments = {"world": world, "rounds": rounds, "options": f"--adaptive --invariant {options}"}
    job = Job("peers.vw:service", arguments, {"rounds": 10}, ("vowpalwabbit",))
    return Peer("Vowpal Wabbit's SquareCB", job, "share", 0.5)


def gradient_boosting(rows):
    job = Job("peers.boosting:banded", {"rows": rows}, {"rows": 90}, ("scikit-learn",))
    return Peer("scikit-learn's gradient boosting", job, "share", 0.9)


def rlberry(episodes, dim):
    arguments, tiny = {"episodes": episodes, "dim": dim}, {"episodes": 4, "dim": 8}
    job = Job("peers.rlberry:lsvi_ucb", arguments, tiny, ("rlberry-scool",))
    return Peer("rlberry-scool's LSVI-UCB", job, "share", 0.8)


def lasso_solver(package, job):
    """`package` on the problem of our `job`."""
    theirs = Job(job.function, job.arguments | {"solver": package}, job.tiny, (package,))
    return Peer(package, theirs, "digits", 7)
