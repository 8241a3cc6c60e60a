"""Deciding which inputs to keep, and saying why."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchlmdp.data.rows import one_term_each
from torchlmdp.features.base import FeatureMap
from torchlmdp.features.selected import fingerprints
from torchlmdp.selection.screening import (
    joint_inputs,
    left_out_errors,
    possible_values,
    predicts_better,
)
from torchlmdp.selection.sequential import STEP, Episodes, Reason, Relevance, relevant_inputs
from torchlmdp.selection.stepwise import select

AFFORDABLE = 128  # Inputs that a learner can use without selecting any.
_FEW = 4  # So few inputs are all kept: a needless one costs less than a missing one.
DENSE = 1 / 3  # If this share of affordable inputs is found to matter, the others likely do too.
_MOST_UNSEEN = 8  # A table may have room for this many times the states that were seen.
_WELL_KNOWN = 30  # Visits to each state, before a table replaces what learns across states.

WHOLE, UNTESTED = Reason("whole"), Reason("affordable")
_WORDS = {
    "moved": "actions move it",
    "reward": "it bears on the reward",
    "jointly": "it bears on the reward, by its square or times another input",
    "end": "it bears on the end",
    "unlit": "it is on only while the indicators kept before it are off",
    "few": "there are too few inputs to risk dropping one",
    "affordable": "no test has shown that it is safe to drop",
    "whole": "whole observations recur, so a table can hold them",
}


def choose_inputs(episodes: Episodes, former: dict[int, Reason]) -> Relevance:
    """The inputs to learn on, given those of the last selection.

    Among many inputs, only those that pass a test are kept. Among few, the others are kept as
    `UNTESTED`, unless the tests show that a small part of them does the work.
    """
    width = episodes.inputs.shape[1]
    everything = range(width)
    tested = [column for column, why in former.items() if why not in (WHOLE, UNTESTED)]
    one_step, affordable = int(episodes.steps.max()) == 1, width <= AFFORDABLE
    if suits_table(everything, episodes, well_known=one_step or bool(tested)):
        return Relevance(dict.fromkeys(everything, WHOLE), False)
    if width <= _FEW:
        return Relevance(dict.fromkeys(everything, Reason("few")), False)
    starts = episodes.starts
    found = Relevance({}, False)
    if not (one_step and affordable):
        found = relevant_inputs(episodes, tested)
        found.kept.pop(STEP, None)  # Where episodes are short, learners always see the step.
    kept, rewards = found.kept, episodes.rewards
    if not (one_step or affordable):
        return found
    taken = episodes.taken[starts]
    blocks = one_term_each(episodes.actions) if episodes.taken is episodes.inputs else None
    if one_step:  # Rows are independent, which allows a stronger test.
        columns = select(taken, rewards, blocks, torch.tensor(list(kept)).long()).columns.tolist()
        kept |= {column: Reason("reward") for column in columns if column not in kept}
    if not affordable:
        return found
    errors = left_out_errors(taken[:, list(kept)], rewards, blocks)
    owners = (episodes.steps[starts] == 0).cumsum(0)
    pairs = joint_inputs(taken, errors, 0 * owners if blocks is None else blocks, owners)
    kept |= {column: Reason("jointly") for column in pairs if column not in kept}
    if kept and suits_table(list(kept), episodes) and not one_step:
        return found
    # Over several steps, a network's penalty decides about the others.
    sparse = (one_step or blocks is None) and 0 < len(kept) < DENSE * width
    if sparse and one_step and not pairs:
        sparse = predicts_better(errors, left_out_errors(taken, rewards, blocks))
    if sparse:
        return found
    return Relevance(dict.fromkeys(everything, UNTESTED) | kept, False)


def suits_table(kept: Sequence[int], episodes: Episodes, well_known: bool = False) -> bool:
    """Whether the `kept` inputs take so few values that each can be learned on its own.

    Most values that an episode gives them must turn up in another too. That is not enough, as a
    simulator may replay the rows of a data set: the values must also fill the space that they span.
    With `well_known`, each must have been seen often, on average.
    """
    if episodes.taken is not episodes.inputs:
        return False
    seen = recurring_values(kept, episodes)
    if seen is None or (well_known and len(episodes.rewards) < _WELL_KNOWN * len(seen)):
        return False
    return possible_values(seen) <= _MOST_UNSEEN * len(seen)


def recurring_values(kept: Sequence[int], episodes: Episodes) -> Tensor | None:
    """The distinct values [m, k] of the `kept` inputs, if most turn up in a second episode."""
    columns = torch.tensor(kept).long()
    hashes = torch.cat([fingerprints(x[:, columns]) for x in episodes.chunks()])
    keys, states = hashes.unique(return_inverse=True)
    visits = (states * len(states) + (episodes.steps == 0).cumsum(0) - 1).unique()
    if ((visits // len(states)).bincount() == 1).sum() >= len(visits) / 2:
        return None
    examples = torch.zeros_like(keys).index_put_((states,), torch.arange(len(states)))
    return episodes.inputs[examples][:, columns]


def rows_belong_to_actions(rows: Tensor, actions: Tensor, rewards: Tensor) -> bool:
    """Whether the taken action's row of `rows` [n, A, d] predicts the reward better than all do."""
    actions = one_term_each(actions)
    if rows.shape[1] * rows.shape[2] > AFFORDABLE:
        flat = rows.flatten(1)[:, select(rows.flatten(1), rewards, actions).columns]
    else:
        flat = rows.flatten(1)
    taken = rows[torch.arange(len(rows)), actions]
    if taken.shape[1] > AFFORDABLE:
        taken = taken[:, select(taken, rewards).columns]
    by_row = left_out_errors(taken, rewards, None)
    return predicts_better(by_row, left_out_errors(flat, rewards, actions))


def named_reasons(kept: dict[int, Reason], inputs: FeatureMap) -> dict[str, str]:
    """Each kept input's name, and why it is kept."""

    def name(column: int) -> str:
        return "the step" if column == STEP else inputs.name(column)

    def why(link: str, other: int | None) -> str:
        if link == "moved" and other is not None:
            return f"actions and {name(other)} move it"
        return _WORDS[link] if other is None else f"it bears on {name(other)}"

    return {
        "every input" if kept[column] == WHOLE else name(column): why(*kept[column])
        for column in sorted(kept)
    }


def doubts(found: Relevance) -> list[str]:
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
