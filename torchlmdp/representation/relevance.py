"""Deciding which inputs matter, and saying why."""

import math
from collections.abc import Mapping

import torch

from torchlmdp.data.dataset import Dataset
from torchlmdp.envs.actions import entry_levels
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import FeatureMap
from torchlmdp.features.observed import PerAction
from torchlmdp.matrices.rows import one_term_each
from torchlmdp.selection.screening import joint_inputs, left_out_errors, predicts_better
from torchlmdp.selection.sequential import STEP, Episodes, Reason, Relevance, relevant_inputs
from torchlmdp.selection.stepwise import select

AFFORDABLE = 128  # Inputs that a learner can use without selecting any.
_MOST_TESTED = 64  # Actions that a test tells apart one by one.
_FEW = 4  # So few inputs are all kept: a needless one costs less than a missing one.

_WORDS = {
    "moved": "actions move it",
    "reward": "it bears on the reward",
    "jointly": "it bears on the reward, by its square or times another input",
    "end": "it bears on the end",
    "exclusive": "it is on only while the indicators kept before it are off",
    "few": "there are too few inputs to risk dropping one",
    "untested": "no test has shown that it is safe to drop",
    "whole": "whole observations recur, so a table can hold them",
}


def tested_inputs(episodes: Episodes, former: Mapping[int, Reason]) -> Relevance:
    """The inputs that pass a test, given the `former` ones. Few inputs get more tests."""
    width, starts, rewards = episodes.inputs.shape[1], episodes.starts, episodes.rewards
    one_step, affordable = int(episodes.steps.max()) == 1, width <= AFFORDABLE
    if width <= _FEW:
        return Relevance(dict.fromkeys(range(width), Reason("few")), False)
    found = (
        Relevance({}, False) if one_step and affordable else relevant_inputs(episodes, [*former])
    )
    kept = found.kept
    # A policy that has learned a joint effect hides it, so that test cannot be repeated.
    kept |= {column: why for column, why in former.items() if why.link == "jointly"}
    kept.pop(STEP, None)  # Where episodes are short, learners always see the step.
    if not (one_step or affordable) or len(kept) == width:
        return found
    taken = episodes.taken[starts]
    blocks = one_term_each(episodes.actions) if episodes.taken is episodes.inputs else None
    if one_step:  # Rows are independent, which allows a stronger test.
        columns = select(taken, rewards, blocks, torch.tensor(list(kept)).long()).columns.tolist()
        kept |= {column: Reason("reward") for column in columns if column not in kept}
    if affordable:
        errors = left_out_errors(taken[:, list(kept)], rewards, blocks)
        owners = (episodes.steps[starts] == 0).cumsum(0)
        pairs = joint_inputs(taken, errors, 0 * owners if blocks is None else blocks, owners)
        kept |= {column: Reason("jointly") for column in pairs if column not in kept}
    # The model of the reward has no joint effects, so their errors are no sign of a missed input.
    joint = any(why.link == "jointly" for why in kept.values())
    return Relevance(kept, found.incomplete and not joint)


def with_few_actions(episodes: Episodes, spec: EnvSpec) -> Episodes:
    """Tests cost the square of the actions, so many are read by their entries, or as two digits."""
    count = spec.num_actions
    if spec.terms is not None or count <= _MOST_TESTED:
        return episodes
    numbers, base = torch.arange(count), math.isqrt(count)
    digits = torch.stack([numbers // base, numbers % base], 1)
    levels = entry_levels(digits if spec.combinations is None else spec.combinations)
    return episodes._replace(actions=levels[episodes.actions])


def rows_belong_to_actions(by_row: PerAction, dataset: Dataset) -> bool:
    """Whether the taken action's row of an observation predicts the reward better than all do."""
    by_row.calibrate(dataset.sample().to(by_row.device))
    rows = dataset.gather(None, lambda part: by_row(part.observations.to(by_row.device)).cpu())
    actions, rewards = one_term_each(dataset.column("actions")), dataset.column("rewards")
    errors = []
    for features, blocks in (
        (rows[torch.arange(len(rows)), actions], None),
        (rows.flatten(1), actions),
    ):
        if features.shape[1] > AFFORDABLE:
            features = features[:, select(features, rewards, blocks).columns]
        errors.append(left_out_errors(features, rewards, blocks))
    return predicts_better(*errors)


def named_reasons(kept: dict[int, Reason], inputs: FeatureMap) -> dict[str, str]:
    """Each kept input's name, and why it is kept."""

    def name(column: int) -> str:
        return "the step" if column == STEP else inputs.name(column)

    def why(link: str, other: int | None) -> str:
        if link == "moved" and other is not None:
            return f"actions and {name(other)} move it"
        return _WORDS[link] if other is None else f"it bears on {name(other)}"

    return {
        "every input" if kept[column].link == "whole" else name(column): why(*kept[column])
        for column in sorted(kept)
    }


def selection_warnings(found: Relevance) -> list[str]:
    """Signs that a selection had too little data."""
    if not found.any_input:
        return [
            "No input was kept: none showed that actions move it, or that it bears on the reward "
            "or the end. If some should, give it more episodes."
        ]
    if found.incomplete:
        return [
            "The reward follows something slow that the kept inputs do not explain. An input may "
            "have been missed: give it more episodes."
        ]
    return []
