"""The benchmarks of real-valued actions."""

from experiments.scoreboard.model import Job, Row, auto

RETURN = "return", "seconds"


def mujoco(name, task, steps, seconds):
    return Row(name, task, auto(task, needs=("mujoco",), steps=steps), RETURN, seconds)


ACTIONS = [
    Row(
        "regulator",
        "A noisy linear regulator, with 4 states and 2 coupled inputs",
        Job("measures.actions:regulator", {"steps": 10_000}, {"steps": 100, "episodes": 2}),
        ("cost_over_riccati", *RETURN),
        25,
    ),
    mujoco("reacher", "Reacher-v5", 15_000, 20),
    mujoco("pusher", "Pusher-v5", 30_000, 100),
    mujoco("walker", "Walker2d-v5", 100_000, 250),
    mujoco("ant", "Ant-v5", 100_000, 400),
]
