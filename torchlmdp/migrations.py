"""Reading what earlier releases stored.

A stored policy acts as it did. A learner's checkpoint keeps its data and its best policies, and
fits the rest again.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchlmdp.features.base import Encoder
from torchlmdp.files import require_known_format
from torchlmdp.heads.lsvi import LSVIHead
from torchlmdp.heads.values import Confidence, FittedQ, StepwiseQ
from torchlmdp.matrices.columns import centre_and_spread
from torchlmdp.matrices.scaling import Standardizer
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.serialization import RETIRED

EXPERIENCE_KEY = "pieces"  # Of a checkpoint's files of transitions, which are never rewritten.


class _Nearest(Encoder, kind="nearest"):
    """Format 3's table: an indicator for each of `points` [m, k], and one for all else.

    A vector counts as the nearest point, each entry measured by its spread among the points. With
    `exact`, one that is not a point gets the last indicator.
    """

    points: Tensor
    _centre: Tensor
    _spread: Tensor
    _scaled: Tensor

    def __init__(self, points: Tensor, exact: bool) -> None:
        super().__init__(len(points) + 1)
        centre, spread = centre_and_spread(points.double())
        derived = {"_centre": centre, "_spread": spread, "_scaled": (points - centre) / spread}
        for name, values in {"points": points, **derived}.items():
            self.register_buffer(name, values, persistent=False)
        self.exact = exact

    def index(self, observations: Tensor, step: int = 0) -> Tensor:
        """[..., k] → [...]: the column that is 1."""
        scaled = (observations - self._centre) / self._spread
        nearest = (self._scaled.square().sum(1) - 2 * scaled @ self._scaled.T).argmin(-1)
        if not self.exact:
            return nearest
        return torch.where(
            (self.points[nearest] == observations).all(-1), nearest, len(self.points)
        )

    def forward(self, observations: Tensor, step: int = 0) -> Tensor:
        return torch.nn.functional.one_hot(self.index(observations), self.width).to(self._like)


def _linear_policy(spec: Any, featurizer: Any, columns: Any, weights: Any, offsets: Any) -> Any:
    """Format 1 had a second greedy policy, for heads that are stacked."""
    return ValuePolicy(spec, featurizer, StepwiseQ(weights, offsets), columns)


def _value_policy(
    spec: Any, featurizer: Any, heads: Any, stationary: bool = False, **options: Any
) -> ValuePolicy:
    """Up to format 3, a policy held a list of each step's values."""
    if stationary:
        heads = LSVIHead(featurizer.width, spec.num_actions, fits=heads[:1])
    return ValuePolicy(spec, featurizer, heads, **options)


def _standardizer(shift: Tensor, scale: Tensor, constant: float, limit: float | None = None) -> Any:
    limits = None if limit is None else shift + limit * torch.stack([-scale, scale])
    return Standardizer(shift, scale, constant, limits)


def _linear_q(
    weights: Tensor, whitener: Tensor, confidence: Confidence, standardizer: Standardizer | None
) -> FittedQ:
    if standardizer is None:
        padded = (torch.nn.functional.pad(each, (0, 1)) for each in (weights, whitener))
        return FittedQ(confidence, *padded)
    weights, whitener = (standardizer.unscaled(each.double()) for each in (weights, whitener))
    return FittedQ(confidence, weights, whitener, standardizer.limits)


def _listed_q(states: Tensor, table: Tensor) -> FittedQ:
    return FittedQ(states=states, table=table, table_leverages=torch.zeros_like(table))


def _indicator_q(table: Tensor) -> FittedQ:
    """Its last row was the value where no column is on."""
    return FittedQ(weights=torch.cat([table[:-1] - table[-1], table[-1:]]).T)


RETIRED.update(
    linear_policy=_linear_policy,
    value_policy=_value_policy,
    standardizer=_standardizer,
    linear_q=_linear_q,
    listed_q=_listed_q,
    indicator_q=_indicator_q,
    open_episode=lambda latest, earned, **_: replace(latest, earned=earned),
)


def current_state(state: dict[str, Any]) -> dict[str, Any]:
    """An algorithm's `state_dict`, as this release writes it. Format 1 had no version in it."""
    version = state.get("format_version", 1)
    require_known_format("The algorithm's state", version)
    for earlier, migrate in enumerate([_from_format_1, _from_format_2, _from_format_3], 1):
        state = migrate(state) if version <= earlier else state
    return state


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    state = old | {"format_version": 2}
    if "scale" in old:  # The LSVI algorithms. Lengths that differ assume nothing of the task.
        state["scale"] = old["scale"] | {"shortest": 0.0, "longest": 1.0}
    if "legs" in old:  # POEM, which finds again what actions move.
        state |= {"moved": {}, "pooled": [False, []]}
    if "model" in old:  # PCID, whose model follows from its decoders and its experience.
        state["decoders"] = old["model"][0]
    return state


def _from_format_2(old: dict[str, Any]) -> dict[str, Any]:
    """Each LSVI algorithm had a state of its own. Its next round is one uniform episode."""
    state = old | {"format_version": 3}
    if "scale" in old:
        wanted, rounds, *_ = old.get("counters", [1, 0])
        state["counters"] = [rounds, wanted, len(old["experience"])]
        state |= {"policies": [old.get("candidates", []), None], "turn": None}
    return state


def _from_format_3(old: dict[str, Any]) -> dict[str, Any]:
    state = old | {"format_version": 4}
    if "scale" in old:
        state |= {"representation": None, "policies": [{}, *old["policies"]], "round": old["turn"]}
    return state


def current_agent(stored: dict[str, Any]) -> dict[str, Any]:
    """An `Agent`'s state. Format 3 kept its records inside its learner's, which held no spec."""
    if "ledger" in (old := stored["agent"]):
        return old
    learner = current_state(old["learner"] | {"format_version": stored["format_version"]})
    *plans, latest, fresh = learner["policies"][:5]
    data, counts = learner["experience"], ("limit", "started", "dropped", "held_back")
    ledger = dict(zip(counts, old["counts"], strict=True), open=latest, fresh=fresh)
    ledger["ended"] = len(old["ended"])
    ledger["stored"] = [(data[place], *columns) for place, *columns in old["stored"]]
    planner = {"planner": learner | {"policies": [*plans, {}]}, "data": data}
    planner |= {"spec": old["spec"], "generator": old["generator"]}
    return old | {
        "ledger": ledger,
        "learner": planner,
        "resets": {},
        "uniforms": [torch.zeros(0), 0],
    }
