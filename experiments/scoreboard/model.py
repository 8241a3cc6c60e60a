"""What the scoreboard is made of."""

from dataclasses import dataclass, field

BUDGET_UNITS = "episodes", "steps", "rounds", "rows", "logs"


@dataclass(frozen=True)
class Job:
    """A call of `function(seed, **arguments)`, which returns a dict of figures.

    `function` is `module:name` within this package. `tiny` replaces arguments, to make a run that
    only shows that the code works. `needs` names optional packages, as pip does.
    """

    function: str
    arguments: dict
    tiny: dict = field(default_factory=dict)
    needs: tuple = ()

    def sized(self, tiny):
        return self.arguments | self.tiny if tiny else self.arguments

    @property
    def budget(self):
        units = [unit for unit in BUDGET_UNITS if unit in self.arguments]
        return ", ".join(f"{self.arguments[unit]:,} {unit}" for unit in units)


@dataclass(frozen=True)
class Peer:
    """Another library on a row's task. Its own package comes first in `job.needs`.

    Its figures are published only if its `score` reaches `bar`: in `job` itself, or else in
    `check`, which gives the same set-up the budget that it was tuned for, or an easier task.
    """

    name: str
    job: Job
    score: str
    bar: float
    check: Job | None = None


@dataclass(frozen=True)
class Row:
    """One line of a table. `measures` are its figures, and `seconds` is a rough cost of a seed."""

    name: str
    task: str
    job: Job
    measures: tuple
    seconds: int
    seeds: int = 3
    peers: tuple = ()


def command(words, tiny, needs=(), **budget):
    """A job for `python -m torchlmdp.train`. `{seed}` in the words stands for the run's seed."""
    small = {unit: None for unit in budget} | {"more": f"{tiny} eval_episodes=2"}
    return Job("measures.commands:train", {"words": words, **budget}, small, needs)


def auto(task, more="", tiny="steps=24 env.horizon=6", needs=(), **budget):
    """`+exp=auto` on a Gymnasium id, with no setting but the budget."""
    words = f"+exp=auto env.id={task} eval_episodes=100 {more}".strip()
    return command(words, tiny, needs, **budget)


def laid_out(name, more="", **options):
    """`auto` on one of `experiments.tasks`, whose layout the seed draws."""
    return auto(f"experiments.tasks:{name}-v0", f"+env.kwargs.layout={{seed}} {more}", **options)
