"""Reading what earlier releases stored.

Each format's changes are undone here. What it did not store yet, a `restore` starts afresh.
"""

from typing import Any

from torchlmdp.files import require_known_format
from torchlmdp.heads.values import StepwiseQ
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.serialization import RETIRED


def _linear_policy(spec: Any, featurizer: Any, columns: Any, weights: Any, offsets: Any) -> Any:
    """Format 1 had a second greedy policy, for heads that are stacked."""
    return ValuePolicy(spec, featurizer, StepwiseQ(weights, offsets), columns)


RETIRED["linear_policy"] = _linear_policy


def current_state(state: dict[str, Any]) -> dict[str, Any]:
    """An algorithm's `state_dict`, as this release writes it. Format 1 had no version in it."""
    version = state.get("format_version", 1)
    require_known_format("The algorithm's state", version)
    for earlier, migrate in enumerate([_from_format_1, _from_format_2], 1):
        state = migrate(state) if version <= earlier else state
    return state


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    state = old | {"format_version": 2}
    if "scale" in old:  # The LSVI algorithms. Lengths that differ assume nothing of the task.
        state["scale"] = old["scale"] | {"shortest": 0.0, "longest": 1.0}
    if "selected_at" in old:  # Sparse LSVI, which finds again what actions move.
        state["moved"] = {}
    if "legs" in old:  # POEM, likewise.
        state |= {"moved": {}, "squares": 0.0, "pooled": [False, []]}
    if "model" in old:  # PCID, whose model follows from its decoders and its experience.
        state["decoders"] = old["model"][0]
    return state


def _from_format_2(old: dict[str, Any]) -> dict[str, Any]:
    """Each LSVI algorithm had a state of its own. Its next batch is one uniform episode."""
    state = old | {"format_version": 3}
    if "scale" not in old:
        return state
    wanted, rounds, built_from, trained_on = old.get("counters", [1, 0, 0, 0])
    representation = {"built_from": built_from, "trained_on": trained_on}
    representation |= {"starts": old.get("starts", {})}
    if "selected_at" in old:  # Sparse LSVI.
        representation |= {"kept": old["columns"], "moved": old["moved"]}
        representation |= {"selected_at": old["selected_at"]}
    if "terms" in old:  # Grown LSVI.
        representation = {"ready": old["head"] is not None, "view": old["view"]}
        representation |= {
            "terms": old["terms"],
            "starts": {False: old["head"]} if old["head"] else {},
        }
    if "basis" in old:  # Sparse discounted LSVI, which selects again from its data.
        representation = {}
    return state | {
        "counters": [rounds, wanted, len(old["experience"])],
        "representation": representation,
        "policies": [old.get("candidates", []), None],
    }
