"""Choosing a featurizer and an algorithm from an environment's spaces, horizon and budget."""

import math
from typing import Any, NamedTuple

import torch

from torchlmdp.algorithms.base import Algorithm
from torchlmdp.algorithms.learner import Learner
from torchlmdp.algorithms.poem import POEM
from torchlmdp.algorithms.presets import (
    LSVIUCB,
    DiscountedLSVI,
    GrownLSVI,
    SparseDiscountedLSVI,
    SparseLSVI,
    as_given,
)
from torchlmdp.envs.base import Environment, spec_of
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import require
from torchlmdp.features.base import as_featurizer
from torchlmdp.features.centred import coded_image
from torchlmdp.features.learned import CNN, Learned
from torchlmdp.features.observed import Identity, OneHot, PerAction, rows_reading
from torchlmdp.representation.base import Representation
from torchlmdp.representation.conjunctions import GrowingConjunctions
from torchlmdp.representation.selected_inputs import SelectedInputs
from torchlmdp.selection.sequential import SHORT_HORIZON

_MOST_STATES = 4096  # With more, it pays to select entries, and to hold only the values seen.
_MOST_FEATURES = 256  # That a head for each step can afford to fit without selecting.
_LEAST_SIDE = 26  # Of an image of whole numbers that is taken for pixels.
_COVER_EPISODES = 60  # For each action and step, which POEM needs to build its covers.

_FEATURIZERS = {"identity": Identity, "one_hot": OneHot, "per_action": PerAction}
_ALGORITHMS = {
    "grown_lsvi": GrownLSVI,
    "lsvi_discounted": DiscountedLSVI,
    "lsvi_ucb": LSVIUCB,
    "poem": POEM,
    "sparse_discounted": SparseDiscountedLSVI,
    "sparse_lsvi": SparseLSVI,
}


class Choice(NamedTuple):
    """The names of a file in conf/featurizer/ and one in conf/algo/, and why."""

    featurizer: str
    algo: str
    reason: str


def auto(
    env: Environment, episodes: int | None = None, seed: int = 0, *, steps: int | None = None
) -> Algorithm:
    """A learner that suits `env`, with a budget of `episodes`, `steps` or both.

    Its `choices()` say what was chosen, and why.
    """
    require(episodes is not None or steps is not None, "auto needs a budget: episodes or steps.")
    choice = choose(spec_of(env), episodes, steps)
    featurizer = _encoder(choice, env.spec, seed)
    learner = _ALGORITHMS[choice.algo](env, featurizer, episodes, seed, steps=steps)
    learner._chosen_because = [choice.reason]
    return learner


def auto_learner(spec: EnvSpec, generator: torch.Generator) -> Learner:
    """The learner inside what `auto` would run, for spaces that come with no environment."""
    choice = choose(spec)
    encoder = _encoder(choice, spec, generator.initial_seed())
    if isinstance(encoder, Learned):
        encoder.suit_values()
    featurizer = as_featurizer(encoder, spec.num_actions)
    representation: Representation
    if choice.algo == "grown_lsvi":
        representation = GrowingConjunctions(spec, {}, encoder, generator.initial_seed())
    elif choice.algo == "sparse_discounted":
        representation = SelectedInputs(spec, {}, featurizer, generator, rows_reading(featurizer))
    else:
        horizon = spec.horizon if choice.algo == "lsvi_ucb" else None
        representation = as_given(spec, {}, featurizer, generator, horizon)
    return Learner(spec, representation)


def _encoder(choice: Choice, spec: EnvSpec, seed: int) -> Any:
    if choice.featurizer == "cnn":
        return CNN(spec.observation, seed=seed)
    return _FEATURIZERS[choice.featurizer](spec.observation)


def choose(spec: EnvSpec, episodes: int | None = None, steps: int | None = None) -> Choice:
    """What can be decided before the first episode. `sparse_discounted` decides more from data."""
    short = spec.horizon <= SHORT_HORIZON and not spec.open_ended
    stepwise = f"episodes last at most {spec.horizon} steps, so each step has a head of its own"
    pooled = "episodes may be long, so one head serves all steps"
    if states := _states(spec):
        seen = f"The observation takes {states:,} values, which a table can hold"
        if short:
            return Choice("one_hot", "lsvi_ucb", f"{seen}, and {stepwise}.")
        return Choice("one_hot", "lsvi_discounted", f"{seen}, and {pooled}.")
    if _has_pixels(spec):
        reason = "The observation holds pixels, so a convolutional network learns the features."
        return Choice("cnn", "lsvi_discounted", reason)
    if coded_image(spec.observation):
        reason = "The observation holds a small image of codes, so conjunctions of its cells grow."
        return Choice("identity", "grown_lsvi", reason)
    if not spec.action_rows:
        reason = (
            f"Any of the observation's {spec.observation.size:,} entries may be irrelevant, so the "
            "data decides which to keep, and the basis to put on them."
        )
        return Choice("identity", "sparse_discounted", reason)
    width = spec.observation.shape[1]
    seen = f"The observation is a row of {width:,} features for each action"
    if not short:
        return Choice("per_action", "sparse_discounted", f"{seen}, and {pooled}.")
    if width <= _MOST_FEATURES:
        return Choice("per_action", "lsvi_ucb", f"{seen}, and {stepwise}.")
    budget = min(_limit(episodes), _limit(steps) / spec.horizon)
    if spec.terms is not None or budget < _COVER_EPISODES * spec.num_actions * spec.horizon:
        return Choice("per_action", "sparse_lsvi", f"{seen}, and {stepwise}, on a few of them.")
    return Choice("per_action", "poem", f"{seen}, and the budget allows exploring step by step.")


def _limit(budget: object) -> float:
    return budget if isinstance(budget, int | float) else math.inf  # The learner checks it.


def _states(spec: EnvSpec) -> int | None:
    """The number of values that a Discrete observation can take, if a table should hold them."""
    space = spec.observation
    if not space.categorical.all():
        return None
    states = float((space.high - space.low + 1).prod())
    # A bandit meets each combination of several entries seldom, and must learn across them.
    few = states <= _MOST_STATES and spec.horizon > 1
    return int(states) if few or space.size == 1 else None


def _has_pixels(spec: EnvSpec) -> bool:
    """Whether its largest array is an image with too many cells to be a grid of codes."""
    space = spec.observation
    shape = max(space.shapes or [space.shape], key=math.prod)
    if len(shape) == 2:  # Only its range and proportions tell a grey image from a table.
        scaled = space.in_unit_range and space.dtype.is_floating_point
        scaled &= max(shape) <= 2 * min(shape) and not spec.action_rows
        return min(shape) >= _LEAST_SIDE and (scaled or bool((space.high == 255).any()))
    if len(shape) not in (3, 4):
        return False
    channels, *sides = shape[-3:] if shape[-3] < shape[-1] else shape[:-4:-1]
    return channels <= 16 and min(sides) >= (
        _LEAST_SIDE if coded_image(space) else _LEAST_SIDE // 3
    )
