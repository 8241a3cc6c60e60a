"""The charts of TensorBoard's Custom Scalars tab: what matters first, titled in plain words.

TensorBoard labels no axes, so every title names its own.
"""

import re
from collections.abc import Mapping

_RESULT, _MODEL, _DETAILS = _CATEGORIES = "Result", "What was learned", "Details"

# Category, title and tag. A run's lines share one colour, so a chart has only one.
_CHARTS = (
    (_RESULT, "Return of the policy", "eval/return_by_steps"),
    (_RESULT, "Return of the policy", "eval/return"),
    (_RESULT, "Optimal return minus the policy's (0 is optimal)", "eval/gap"),
    (_RESULT, "Return while exploring", "train/return"),
    (_RESULT, "Total regret (climbs while exploring)", "train/regret"),
    (_RESULT, "Coverage of the rarest state (0 is a miss)", "cover/true_coverage"),
    (_RESULT, "Policies in the cover", "cover/size"),
    (_MODEL, "Learned features' loss (on new data each time)", "representation/loss"),
    (_MODEL, "Learned features' loss on values", "representation/value_loss"),
    (_MODEL, "Inputs or groups kept", "representation/open_groups"),
    (_MODEL, "Inputs kept", "selection/kept_inputs"),
    (_MODEL, "Conjunctions grown", "selection/conjunctions"),
    (_MODEL, "Features that the emulator selected", "emulator/selected_features"),
    (_MODEL, "Mean features that the plan selected for a step", "lsvi/selected_features"),
    (_MODEL, "Distinct next states (anchors)", "emulator/anchors"),
    (_MODEL, "Emulator's worst prediction error", "emulator/worst_error"),
    (_MODEL, "Emulator's held-out error (1 is no skill)", "emulator/held_out_error"),
    (_MODEL, "Bellman error (root mean square)", "lsvi/bellman_error"),
    (_MODEL, "Mean bonus (below 0: a cautious plan)", "lsvi/bonus"),
    (
        _MODEL,
        "Information gathered (log det; restarts when features change)",
        "lsvi/log_determinant",
    ),
    (_DETAILS, "Anchors that the cover misses", "cover/uncovered_anchors"),
    (_DETAILS, "Emulator's worst negative probability", "emulator/worst_negative"),
    (_DETAILS, "Emulator's ℓ₁ mass", "emulator/l1_mass"),
    (_DETAILS, "Emulator's bounds widened (1 is not)", "emulator/widening"),
    (_DETAILS, "Strength of the sparsity penalty", "representation/penalty_strength"),
    (_DETAILS, "Optimal return", "eval/optimal_return"),
    (_DETAILS, "Return while exploring, as in CleanRL", "charts/episodic_return"),
)


def _untitled(tag: str) -> tuple[str, str, str]:
    section, _, name = tag.partition("/")
    if section == "representation":
        return _MODEL, f"Learned features' {re.sub('[/_]', ' ', name)}", tag
    return _DETAILS, re.sub("[/_]", " ", tag).capitalize(), tag


def layout(axes: Mapping[str, str]) -> dict[str, dict[str, list[object]]]:
    """The argument of `custom_scalars`, for the tags of `axes` alone, so that no chart is empty."""
    titled = {tag for _, _, tag in _CHARTS}
    others = [_untitled(tag) for tag in axes if tag not in titled]
    categories: dict[str, dict[str, list[object]]] = {name: {} for name in _CATEGORIES}
    for category, title, tag in (*_CHARTS, *others):
        if tag in axes and f"{tag}_by_steps" not in axes:
            categories[category][f"{title}, by {axes[tag]}"] = [
                "Multiline",
                [f"^{re.escape(tag)}$"],
            ]
    return {name: charts for name, charts in categories.items() if charts}
