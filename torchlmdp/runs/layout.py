"""The charts of TensorBoard's Custom Scalars tab: what matters first, titled in plain words.

TensorBoard labels no axes, so every title names its own.
"""

import re
from collections.abc import Mapping

_MODEL, _DETAILS = "What was learned", "Details"
# Titles by category and tag. A run's lines share one colour, so a chart has only one.
_TITLES = {
    "Result": {
        "eval/return_by_steps": "Return of the policy",
        "eval/return": "Return of the policy",
        "eval/gap": "Optimal return minus the policy's (0 is optimal)",
        "train/return": "Return while exploring",
        "train/regret": "Total regret (climbs while exploring)",
        "cover/true_coverage": "Coverage of the rarest state (0 is a miss)",
        "cover/size": "Policies in the cover",
    },
    _MODEL: {
        "representation/loss": "Learned features' loss (on new data each time)",
        "representation/value_loss": "Learned features' loss on values",
        "representation/open_groups": "Inputs or groups kept",
        "selection/kept_inputs": "Inputs kept",
        "selection/conjunctions": "Conjunctions grown",
        "emulator/selected_features": "Features that the emulator selected",
        "lsvi/selected_features": "Mean features that the plan selected for a step",
        "emulator/anchors": "Distinct next states (anchors)",
        "emulator/worst_error": "Emulator's worst prediction error",
        "emulator/held_out_error": "Emulator's held-out error (1 is no skill)",
        "lsvi/bellman_error": "Bellman error (root mean square)",
        "lsvi/bonus": "Mean bonus (below 0: a pessimistic plan)",
        "lsvi/log_determinant": "Information gathered (log det; restarts when features change)",
    },
    _DETAILS: {
        "cover/uncovered_anchors": "Anchors that the cover misses",
        "emulator/worst_negative": "Emulator's worst negative probability",
        "emulator/l1_mass": "Emulator's ℓ₁ mass",
        "emulator/widening": "Emulator's bounds widened (1 is not)",
        "representation/penalty_strength": "Strength of the sparsity penalty",
        "eval/optimal_return": "Optimal return",
        "charts/episodic_return": "Return while exploring, as in CleanRL",
    },
}


def layout(axes: Mapping[str, str]) -> dict[str, dict[str, list[object]]]:
    """The argument of `custom_scalars`, for the tags of `axes` alone, so that no chart is empty."""
    titles = {category: dict(each) for category, each in _TITLES.items()}
    for tag in axes:
        if not any(tag in each for each in _TITLES.values()):
            words = re.sub("[/_]", " ", tag.replace("representation/", "Learned features' "))
            category = _MODEL if tag.startswith("representation/") else _DETAILS
            titles[category][tag] = words.capitalize()
    categories: dict[str, dict[str, list[object]]] = {}
    for category, each in titles.items():
        for tag, title in each.items():
            if tag in axes and f"{tag}_by_steps" not in axes:
                charts = categories.setdefault(category, {})
                charts[f"{title}, by {axes[tag]}"] = ["Multiline", [f"^{re.escape(tag)}$"]]
    return categories
