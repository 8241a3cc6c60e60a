"""The one rule for a model: the simplest that no other beats on held-out transitions."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from torchlmdp.features.selected import fingerprints
from torchlmdp.matrices.columns import MOST_SPREADS, robust_centre_and_spread, with_intercept
from torchlmdp.representation.models import Model
from torchlmdp.representation.relevance import AFFORDABLE
from torchlmdp.selection.dependence import standardized
from torchlmdp.selection.sequential import Episodes

_SIGNIFICANT = 3.0  # Standard errors.
_ROUNDING = 1e-4  # Of an outcome's variance. Errors that differ by less are equal.
_SLACK = 0.05  # The share by which a line may err more than a network, on any outcome.
_RUN = 25  # Consecutive steps, which are held out together.
_FOURIER = 256
_RIDGES = 0.01, 3, 100  # On features of variance 1.

Key = TypeVar("Key")


def best_model(episodes: Episodes, tested: Sequence[int], limit: int | None) -> Model:
    """The `simplest` of a table, a linear model and a network.

    The outcomes are what a linear MDP is linear in: the reward, the end and the next inputs. Each
    half of the data predicts the other. A table or a network corrects a linear fit, and random
    Fourier features stand in for the network, which would take long to train. A simpler model must
    have something to go on: a table needs states that recur, and over several steps a line needs
    ten rows for each weight, and must explain the reward.

    Models rely on the inputs that were `tested`. Among few inputs they do so only if those are
    under a third, since otherwise the rest likely matter too.
    """
    everything = tuple(range(episodes.inputs.shape[1]))
    few = len(everything) <= AFFORDABLE
    core = everything if few and not 0 < 3 * len(tested) < len(everything) else tuple(tested)
    untested = tuple(sorted({*everything} - {*core}))
    widest = everything if few else core
    if episodes.taken is not episodes.inputs:
        return Model("rows", widest, (), limit)

    data, losses = Halves(episodes, core), {}
    plain, actions = data.linear(core), len(episodes.actions.unique())
    for others in dict.fromkeys([untested, ()]):
        # In one step no untried action leads anywhere new, so a table waits for data on each.
        if recur(episodes, core + others, actions if limit == 1 else 1):
            # Shrinkage would hide what it costs to split the counts by inputs that are idle.
            ridges = _RIDGES if {*core, *others} <= {*tested} else _RIDGES[:1]
            errors = data.table(core + others, plain, ridges)
            losses[Model("table", core, others)] = data.held_out(errors)
    for columns in dict.fromkeys([widest, core]):
        errors = data.held_out(plain if columns == core else data.linear(columns))
        weights = (1 + len(columns)) * actions
        if limit == 1 or (10 * weights < len(errors) and _beats(errors, data.outcomes.square())[0]):
            losses[Model("linear", columns)] = errors
    curved = Model("fourier", core) if limit == 1 else Model("network", core, untested * few)
    losses[curved] = data.held_out(data.fourier(core, bool(limit), plain))
    # Rare outcomes blunt the test, and a line that is wrongly chosen costs far more than a network.
    floor = (1 + _SLACK) * losses[curved].mean(0) + _ROUNDING
    for model, errors in [*losses.items()]:
        if model.kind == "linear" and limit != 1 and (errors.mean(0) > floor).any():
            del losses[model]
    model = simplest(losses)
    # One line serves all steps, unless episodes end early, which the time left then bears on.
    if model.kind == "linear" and limit != 1 and not data.outcomes[:, 1:2].any():
        return model
    return model._replace(limit=limit)


def simplest(losses: Mapping[Key, Tensor]) -> Key:
    """The first model whose `losses` [n, T] no other beats on any outcome, or else the best."""

    def unbeaten(model: Key) -> bool:
        return not any(_beats(rival, losses[model]).any() for rival in losses.values())

    least = min(losses, key=lambda model: float((losses[model].mean(0) + _ROUNDING).log().sum()))
    return next(filter(unbeaten, losses), least)


def recur(episodes: Episodes, columns: Sequence[int], times: int = 1) -> bool:
    """Whether most values that an episode acts on, in these inputs, turn up in so many others too.

    Its last observation is left out, as a log may fill that in with the next episode's first.
    """
    if len(columns) > AFFORDABLE and not recur(episodes, columns[:AFFORDABLE], times):
        return False  # Some of them cannot recur less often, and are quicker to test.
    states = _keys(episodes, columns).unique(return_inverse=True)[1]
    visits = (states * len(states) + (episodes.steps == 0).cumsum(0) - 1)[episodes.starts].unique()
    counts = (visits // len(states)).bincount()
    return bool(counts[counts <= times].sum() < len(visits) / 2)


class Halves:
    """Fits to each half of the transitions. Each gives its residuals on all of them, [2, n, T]."""

    def __init__(self, episodes: Episodes, core: Sequence[int]) -> None:
        self._episodes, self._starts = episodes, episodes.starts
        starts, steps = self._starts, episodes.steps[self._starts]
        # The halves are random, since actions that alternate would leave each with only one.
        runs, generator = (steps % _RUN == 0).cumsum(0) - 1, torch.Generator().manual_seed(0)
        self._half = (torch.randperm(int(runs[-1]) + 1, generator=generator) % 2)[runs]
        self._terms = episodes.actions.view(len(starts), -1).unique(return_inverse=True)[1]
        outcomes = [episodes.rewards[:, None]]
        if steps.any():  # An end at the last step may be the clock's.
            inputs = episodes.inputs[:, list(core)]
            ends = episodes.terminated & (steps < steps.max())
            outcomes += [ends[:, None], inputs[starts + 1] - inputs[starts]]
        self.outcomes = standardized(torch.cat([each.double() for each in outcomes], 1)).float()

    def held_out(self, residuals: Tensor) -> Tensor:
        """[n, T]: each row's squared error in the fit to the other half."""
        return residuals[1 - self._half, torch.arange(len(self._half))].square()

    def linear(self, columns: Sequence[int]) -> Tensor:
        """Slopes that the actions share, and then what each entry of an action adds to them."""
        inputs, residuals = self._inputs(columns), self.outcomes.expand(2, -1, -1)
        for blocks in 0 * self._half, *(self._terms - self._terms.amin(0)).T:
            residuals = self._ridge(inputs, blocks, residuals)
        return residuals

    def table(
        self, columns: Sequence[int], residuals: Tensor, ridges: Sequence[float] = _RIDGES[:1]
    ) -> Tensor:
        """The mean residual of each state and action, shrunk by the best of `ridges`."""
        keys = _keys(self._episodes, columns)[self._starts], fingerprints(self._terms)
        states, actions = (each.unique(return_inverse=True)[1] for each in keys)
        cells = (states * len(actions) + actions).unique(return_inverse=True)[1]
        tried = [residuals.clone() for _ in ridges]
        for half, errors in enumerate(residuals):
            own = cells[self._half == half]
            sums = torch.zeros_like(errors).index_add_(0, own, errors[self._half == half])
            visits = own.bincount(minlength=len(sums))[:, None]
            for ridge, corrected in zip(ridges, tried, strict=True):
                corrected[half] -= (sums / (visits + ridge))[cells]
        return self._best(tried)

    def fourier(self, columns: Sequence[int], clock: bool, residuals: Tensor) -> Tensor:
        """Cosines of the inputs, any step and a random code of the action, at several scales."""
        given = self._episodes.inputs[:, list(columns)][self._starts].T.contiguous()
        ranks = torch.searchsorted(given.sort().values, given).T  # No sentinel sets their scale.
        inputs, generator = standardized(ranks.float()), torch.Generator().manual_seed(0)
        if clock:
            steps = standardized(self._episodes.steps[self._starts, None].float())
            inputs = torch.cat([inputs, steps], 1)
        width, entries = max(1, inputs.shape[1]), self._terms.shape[1]
        rates = torch.randn(inputs.shape[1], _FOURIER, generator=generator)
        # Half of them follow about two inputs, and half follow all.
        rates[:, ::2] *= torch.rand(rates[:, ::2].shape, generator=generator) < 2 / width
        rates *= 2 ** torch.linspace(-1, 2, _FOURIER) / rates.norm(dim=0).clamp(min=1)
        codes = torch.randn(int(self._terms.max()) + 1, _FOURIER, generator=generator)
        phases = math.tau * torch.rand(_FOURIER, generator=generator)
        angles = inputs @ rates + sum(codes[x] for x in self._terms.T) / entries**0.5 + phases
        return self._ridge(angles.cos(), 0 * self._half, residuals)

    def _inputs(self, columns: Sequence[int]) -> Tensor:
        inputs = self._episodes.inputs[:, list(columns)][self._starts]
        centre, spread = robust_centre_and_spread(inputs)
        return ((inputs - centre) / spread).clamp(-MOST_SPREADS, MOST_SPREADS)

    def _ridge(self, features: Tensor, blocks: Tensor, targets: Tensor) -> Tensor:
        """A regression for each of `blocks` [n], at the best held-out ridge for each target."""
        features, tried = (
            with_intercept(features),
            [targets.clone() for _ in range(len(_RIDGES) + 1)],
        )
        for rows in blocks.argsort().split(blocks.bincount().tolist()):
            design = features[rows]
            for half in 0, 1:
                own = self._half[rows] == half
                known = design[own]
                gram, moments = (
                    (known.T @ known).double(),
                    (known.T @ targets[half, rows[own]]).double(),
                )
                for ridge, errors in zip(_RIDGES, tried, strict=False):
                    shrunk = gram + ridge * torch.eye(len(gram))
                    errors[half, rows] -= design @ torch.linalg.solve(shrunk, moments).float()
        return self._best(tried)

    def _best(self, tried: list[Tensor]) -> Tensor:
        """For each target, the residuals with the least held-out error."""
        best = torch.stack([self.held_out(errors).sum(0) for errors in tried]).argmin(0)
        return torch.stack(tried).take_along_dim(best[None, None, None], 0)[0]


def _beats(losses: Tensor, rivals: Tensor) -> Tensor:
    """[T]: whether `losses` [n, T] are significantly below those of `rivals`."""
    gains = rivals - losses
    return gains.sum(0) > _SIGNIFICANT * gains.norm(dim=0) + _ROUNDING * len(gains)


def _keys(episodes: Episodes, columns: Sequence[int]) -> Tensor:
    chosen = torch.tensor(columns).long()
    return torch.cat([fingerprints(chunk[:, chosen]) for chunk in episodes.batches()])
