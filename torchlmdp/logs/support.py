"""Where a log has real-valued actions, and which of them lie near those of another policy."""

import math
from dataclasses import replace

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.envs.actions import ActionTerms, action_terms
from torchlmdp.features.base import Featurizer
from torchlmdp.heads.ridge import least_squares
from torchlmdp.heads.values import Confidence
from torchlmdp.logs.actions import gridded_entries, numbered
from torchlmdp.logs.columns import FEWEST_ROWS
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.features import planned, suited_features
from torchlmdp.logs.logged import LoggedData
from torchlmdp.logs.outliers import bounded_rewards
from torchlmdp.matrices.columns import with_intercept
from torchlmdp.memory import chunked
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.policies.supported import ActionRange
from torchlmdp.representation.model_choice import simplest

_MOST_ROWS = 8192  # Of a regression of the actions. Evenly spaced rows stand for the rest.
_TAIL, _MARGIN = 0.01, 0.1  # A range ends at most so far, in spans, beyond the quantile of a tail.
_SIZES = None, 9, 17  # Of the basis of an entry. The first is that of the learners.
_SLACK = 0.03  # Of a range: an action so far beyond its end still counts as covered.
_SCORING_STEPS, _WILD = 6, 10  # Of the fit of a scale, and the most scales that an error counts as.
_NARROWER = 0.8  # A range follows something else only if that leaves at most this share of it.
_NO_CHOICE = 0.5  # Von Neumann's ratio, which is 2 for independent errors.
_WIDEST = 0.25  # Of an entry's range: the window in which a logged action counts as the policy's.


class Support:
    """The `range` of a log's actions, and the `terms` of a policy that plays within it.

    It puts the log in the range's basis, and leaves any rows far outside that out of fits.
    """

    def __init__(self, log: EpisodeLog) -> None:
        self._log, box, own = log, log.spec.terms, log.entries.double()
        assert box is not None
        gridded, mixing = gridded_entries(own), torch.eye(own.shape[1], dtype=torch.float64)
        by_entry = [x.unique() for x in own.T]
        by_entry = [x if few else x[[0, -1]] for x, few in zip(by_entry, gridded, strict=True)]
        values = torch.cat(by_entry).to(box.values.dtype)
        levels = ActionTerms(values, [*map(len, by_entry)], box.shape, box=box.bounds)
        self.terms = levels if gridded.all() else box.spanning(own)
        rules = {entry: rule for entry, x in enumerate(own.T) if (rule := _rule(log, x))}
        centres, scales = ([rule[part] for rule in rules.values()] for part in (0, 1))
        self.range = ActionRange(levels, levels, gridded, mixing, [*rules], centres, scales)
        states = chunked(torch.arange(len(log.origins)), log.spec.observation.size)
        frames = [self.range.frame(log.observations(each).to_dense()) for each in states]
        self._centres, self._scales = torch.cat(frames, 1)
        relative = self._relative(log.before, own)
        for entry in rules:
            # Where a rule left no choice, what remains is the error of its fit, which is alike in
            # like states. Shuffled, that takes no credit for what the state earned.
            ordered = relative[self._centres[log.before, entry].argsort(), entry]
            if ordered.diff().var() < _NO_CHOICE * ordered.var():
                shuffled = torch.randperm(len(log), generator=torch.Generator().manual_seed(0))
                relative[:, entry] = ordered[shuffled]
        for entry in range(1, own.shape[1]):  # What the entries before it leave of each.
            earlier = relative[:, :entry] - relative[:, :entry].mean(0)
            slopes = earlier.pinverse() @ relative[:, entry]
            left = relative[:, entry] - relative[:, :entry] @ slopes
            if _ends(left).diff() < _NARROWER * _ends(relative[:, entry]).diff():
                relative[:, entry], mixing[entry, :entry] = left, slopes
        # A rule is known only roughly, so its range keeps inside the tails.
        margins = [0.0 if entry in rules else _MARGIN for entry in range(len(gridded))]
        ends = torch.stack([*map(_ends, relative.T, margins)], 1)
        self.range.basis = basis = _basis(ends, relative, log)
        inside = (relative == relative.clamp(*ends)).all(1)
        log.take_actions(log.spec.with_terms(basis), basis.positions(relative), inside)
        # So wide a window holds about 2√n of the n episodes, in every entry and at every step.
        cuts = log.longest * max(int((~gridded).sum()), 1)
        self._window = min((2 / math.sqrt(len(log) / log.longest)) ** (1 / cuts), _WIDEST)

    def shares(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Own actions [K, B, J] at `states` → J times their mean shares, and which are covered."""
        basis, (fractions, covered) = self.range.basis, self._fractions(states, actions)
        shares = basis.shares(basis.at(fractions.flatten(0, 1))).unflatten(0, covered.shape)
        return actions.shape[2] * shares.mean(0), covered

    def densities(self, rows: Tensor, actions: Tensor) -> Tensor:
        """At the logged actions of `rows`: the density of own `actions` [K, rows, J], smoothed.

        Each is spread evenly over a window. In a gridded entry it must be the logged value.
        """
        states, logged = self._log.before[rows], self._log.entries[rows].double()
        basis, (played, covered) = self.range.basis, self._fractions(states, actions)
        low, high = ((played + side * self._window).clamp(0, 1) for side in (-0.5, 0.5))
        place = (self._relative(states, logged) - basis.low) / (basis.high - basis.low)
        width = (high - low) * (basis.high - basis.low) * self._scales[states]
        near = ((low <= place) & (place <= high)) / width
        densities = torch.where(self.range.gridded, self._same(actions, logged), near)
        return (densities.prod(2) * covered).mean(0)

    def _fractions(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """How far along the range they lie, and whether the log has any like them, [K, B]."""
        basis, levels = self.range.basis, self.range.levels
        above, span = self._relative(states, actions) - basis.low, basis.high - basis.low
        fractions = (above / span).nan_to_num().clamp(0, 1)
        within = (above - fractions * span).abs() <= (_SLACK * span).clamp(min=1e-6)
        nearest = levels.values[levels.nearest(actions.flatten(0, 1))].view_as(actions)
        return fractions, (within & (self._same(actions, nearest) | ~self.range.gridded)).all(2)

    def _same(self, actions: Tensor, others: Tensor) -> Tensor:
        levels = self.range.levels
        return (actions - others).abs() <= 1e-4 * (levels.high - levels.low) + 1e-6 * others.abs()

    def _relative(self, states: Tensor, actions: Tensor) -> Tensor:
        scaled = (actions - self._centres[states]) / self._scales[states]
        return scaled @ self.range.mixing.inverse().T


def _basis(ends: Tensor, relative: Tensor, log: EpisodeLog) -> ActionTerms:
    """Splines between the `ends` [2, J]: the fewest that no more beat on held-out rewards."""
    wide, half = spaces.Box(ends[0].numpy() - 1, ends[1].numpy() + 1, dtype=np.float64), log.half()
    losses: dict[ActionTerms, Tensor] = {}
    rewards = torch.from_numpy(bounded_rewards(log.rewards.numpy()))[:, None]
    for size in _SIZES:
        basis = replace(action_terms(wide, size), smooth=True).spanning(ends)
        if min(half.sum(), (~half).sum()) < FEWEST_ROWS * basis.count or not rewards.var():
            return simplest(losses) if losses else basis
        shares = basis.shares(basis.positions(relative))
        one, other = (
            with_intercept(shares) @ least_squares(shares[x], rewards[x])[0] for x in (half, ~half)
        )
        losses[basis] = (rewards - other.where(half[:, None], one)).square() / rewards.var()
    return simplest(losses)


def _rule(log: EpisodeLog, entry: Tensor) -> tuple[ValuePolicy, ValuePolicy] | None:
    """The regressions for the centre and the scale of an `entry` [n], if those narrow its range."""
    rows = slice(None, None, -(-len(log) // _MOST_ROWS))
    seen, entry = log.observations(log.before[rows]), entry[rows]

    def regressed(targets: Tensor, featurizer: Featurizer | None) -> tuple[ValuePolicy, Tensor]:
        zeros, layout = torch.zeros(len(targets)), log.spec.observation
        data = LoggedData(seen, zeros, targets, seen, zeros + 1, space=layout)
        single = EpisodeLog(data, numbered(data, layout))
        featurizer = featurizer or suited_features(single, None, True)[0]
        (regression,) = planned(single, featurizer, True).steps
        fit = regression.regressor.fit(targets)
        values = fit.regressor.frozen(fit, Confidence(fit.offset))
        return ValuePolicy(single.spec, featurizer, [values], [regression.columns]), fit.residuals

    centre, errors = regressed(entry, None)
    if not len(centre.columns[0]) or not errors.any():  # type: ignore[index]
        return None
    sizes = errors.abs()
    logarithms = (sizes + sizes.mean()).log()
    for _ in range(_SCORING_STEPS):  # Fisher scoring for log E|error|, which is linear in features.
        scale, unexplained = regressed(logarithms, centre.featurizer)
        scales = (logarithms - unexplained).exp()
        logarithms = scales.log() + (sizes / scales).clamp(max=_WILD) - 1
    narrower = scales.mean() * _ends(errors / scales).diff() < _NARROWER * _ends(entry).diff()
    return (centre, scale) if narrower else None


def _ends(values: Tensor, margin: float = _MARGIN) -> Tensor:
    """The lowest and the highest of `values`, but for a few that lie far from the others."""
    ordered, tail = values.sort().values, int(_TAIL * len(values))
    low, high = ordered[tail], ordered[-1 - tail]
    near = (ordered - ordered.clamp(low, high)).abs() <= margin * (high - low)
    return (ordered[near] if low < high else ordered)[[0, -1]]
