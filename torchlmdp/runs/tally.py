"""What a run counts beside its algorithm."""

from dataclasses import dataclass, field
from typing import Any

EARLY_POINTS = 6  # Of the learning curve, before its first eighth.


@dataclass
class Tally:
    """Every checkpoint stores these fields by name."""

    seconds: float = 0.0
    eval_episodes: int = 0
    check_episodes: int = 0  # Those of `eval_episodes` that checked the environment.
    evaluations: int = -EARLY_POINTS  # The last point of the curve: see `Curves.current_point`.
    explored: int = 0  # Steps of the horizon, over all passes.
    regret: float = 0.0
    return_curve: list[list[float]] = field(default_factory=list)
    steps_curve: list[list[float]] = field(default_factory=list)
    regret_curve: list[list[float]] = field(default_factory=list)
    dashboard: dict[str, Any] = field(default_factory=dict)
    coverage: list[float] = field(default_factory=list)
    spaces: dict[str, str] = field(default_factory=dict)
