"""Forward selection of the inputs that matter to a task, by tests on whole episodes.

An input is kept if actions move it, or if it predicts the reward, the termination or the change in
a kept input. Each test correlates the input with probes: series that come from the task, such as
the action times a kept input. An irrelevant input is independent of every probe, however well it
predicts itself.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchlmdp.matrices.columns import unit_columns
from torchlmdp.memory import CHUNK_ENTRIES, chunked
from torchlmdp.selection.dependence import (
    FALSE_POSITIVE_RATE,
    Timeline,
    episode_evidence,
    evidence_threshold,
    standardized,
    step_evidence,
)
from torchlmdp.selection.standardised import EXPLAINED, orthonormal, residuals

STEP = -1  # Stands for the step among the kept inputs.
SHORT_HORIZON = 50  # Up to this, there is data enough at each step to tell the steps apart.

_HARMONICS = 5  # Cosines of an input's rank: a basis for smooth functions of it.
_WIDEST = 256  # The most columns of context times actions. It bounds the cost of a test.
_SHORTLIST = 8  # Candidates that get a costlier test at one time.
_NEGLIGIBLE = 0.05  # A share of a variance that a better model of the same inputs might explain.

# Columns of the inputs, [N, c] → the evidence that each probe has for each, [m, c].
Test = Callable[[Tensor], Tensor]


class Episodes(NamedTuple):
    """N observations in episode order, each episode's last included, and the n steps between them.

    `inputs` is [N, d], and `steps` [N] counts from 0 in each episode. Where inputs differ by
    action, `inputs` holds their mean and `taken` the chosen action's; otherwise they are one
    tensor. The others are [n], but `actions` is [n, J] where each is J terms.
    """

    inputs: Tensor
    taken: Tensor
    steps: Tensor
    actions: Tensor
    rewards: Tensor
    terminated: Tensor

    @property
    def starts(self) -> Tensor:
        """[n]: the observation that each step starts from."""
        return (self.steps.roll(-1) > 0).nonzero()[:, 0]

    def batches(self) -> tuple[Tensor, ...]:
        """The rows of `inputs`, in parts whose temporaries are small."""
        return chunked(self.inputs)


class Reason(NamedTuple):
    """Why an input is kept, such as "moved" or "reward", and the `other` input involved."""

    link: str
    other: int | None = None


class Relevance(NamedTuple):
    """The `kept` inputs in the order found. `incomplete` if the reward seems to follow another."""

    kept: dict[int, Reason]
    incomplete: bool

    @property
    def any_input(self) -> bool:
        return any(column != STEP for column in self.kept)


def relevant_inputs(
    episodes: Episodes, former: Sequence[int] = (), given: Mapping[int, Reason] | None = None
) -> Relevance:
    """The inputs to keep beside those `given`, in time linear in their number.

    Those of `former` are tested again first. As they are few, they need less evidence. The inputs
    are standardized in place.
    """
    search, former = _Search(episodes, given or {}), [each for each in former if each != STEP]
    # Inputs that correlate with a former one are tested too, in case it is their noisy copy.
    alike = episodes.inputs[:, former].mT @ episodes.inputs / len(episodes.inputs)
    rivals = torch.cat([torch.tensor(former).long(), (alike.abs() > 0.9).any(0).nonzero()[:, 0]])
    for candidates in rivals.unique(), torch.arange(episodes.inputs.shape[1]):
        tests = search.add_exclusive, search.add_moved, search.add_predictive
        while len(candidates) and any(test(candidates) for test in tests):
            pass
    return Relevance(search.kept, search.incomplete)


class _Search:
    """The state of one forward selection. Each `add_` method returns whether it kept an input.

    `frames` is the timeline of the N observations, and `moves` that of the n transitions.
    """

    def __init__(self, episodes: Episodes, given: Mapping[int, Reason]) -> None:
        self.data, self.shared = episodes, episodes.taken is episodes.inputs
        # A test holds a chunk of columns beside their innovations.
        self.chunk = max(64, CHUNK_ENTRIES // (2 * len(episodes.steps)))
        for inputs in {episodes.inputs, episodes.taken}:
            for part in inputs.split(self.chunk, 1):
                part.copy_(standardized(part))
        self.rows = episodes.starts
        self.shown = ~_placeholders(episodes)
        self.frames = Timeline(episodes.steps, self.shown)
        self.moves = Timeline(episodes.steps[self.rows])
        taken, numbers = episodes.actions.view(len(self.rows), -1).unique(return_inverse=True)
        self.actions = torch.zeros(len(numbers), len(taken)).scatter_(1, numbers, 1.0)
        self.kept, self.incomplete = dict(given), False
        self.redundant: set[int] = set()  # Inputs that passed the last test of `add_moved`.

    def add_moved(self, candidates: Tensor) -> bool:
        """Keep the inputs whose innovations follow the action, alone or times a kept input."""
        context, owners = self._context(2)
        centred_actions = self.actions - self.actions.mean(0)
        probes = self._innovation_probes(_products(context, centred_actions))
        reasons = [Reason("moved", owner) for owner in owners for _ in centred_actions.mT]

        def test(values: Tensor) -> Tensor:
            innovations = self.frames.innovations(values)
            # A force shows in a speed at once, and in a position one step later.
            return torch.maximum(*(_delayed(probes, innovations, lag) for lag in (1, 2)))

        passed = self._passing(self.data.inputs, candidates, test, reasons)
        self.redundant = set(passed) if self.shared else set()
        recent = torch.cat([self._on_frames(self.actions).roll(lag, 0) for lag in (1, 2)], 1)
        return self._admit(self.data.inputs, passed, test, len(candidates) * len(reasons), recent)

    def add_exclusive(self, candidates: Tensor) -> bool:
        """Where the kept inputs are indicators, keep those that are on only while all are off.

        This finds the rest of a one-hot code, including states that were visited too seldom for a
        correlation test.
        """
        kept = self.data.inputs[:, [column for column in self.kept if column != STEP]]
        if not kept.numel() or ((kept > kept.amin(0)) & (kept < kept.amax(0))).any():
            return False
        all_off, others = (kept <= 0).all(1), self._others(candidates)
        parts = self.data.inputs.split(self.chunk, 1)
        peaks = torch.cat([(part * ~all_off[:, None]).amax(0) for part in parts])
        exclusive = others[peaks[others] <= 0]
        lit = self.data.inputs[:, exclusive] > 0
        # Onsets at one step count once, as a clock would repeat them in every episode.
        onsets = lit & ~(lit.roll(1, 0) & (self.data.steps > 0)[:, None])
        times = torch.tensor([len(self.data.steps[onset].unique()) for onset in onsets.mT])
        shares = torch.cat([(part > 0).float().mean(0) for part in parts])[others]
        share = all_off.float().mean()
        rivals = ((shares > 0) & (shares <= share)).sum()  # No other input could have passed.
        likely = rivals * share**times < FALSE_POSITIVE_RATE
        if (lit.sum(1) == all_off).all():  # They complete a one-hot code, which is no accident.
            likely.fill_(True)
        passed = exclusive[(times > 0) & likely]
        self.kept |= dict.fromkeys(passed.tolist(), Reason("exclusive"))
        return bool(len(passed))

    def add_predictive(self, candidates: Tensor) -> bool:
        """Keep the inputs that predict the residuals of a model on the kept inputs.

        The model is of the reward, the termination and the change in each kept input.
        """
        errors, targets = self._unexplained()
        # Noise in a reward has no memory, and a missing input usually has.
        persistence = (errors * errors.roll(1, 0) * (self.moves.steps > 0)[:, None]).mean(0)
        self.incomplete = targets[:1] == [Reason("reward")] and bool(persistence[0] > 0.25)
        if not targets:
            return False
        context = torch.cat([self._context(2)[0], self.actions], 1)
        factors = [self.actions if target.link == "input" else context for target in targets]
        reasons = [
            target for target, factor in zip(targets, factors, strict=True) for _ in factor.mT
        ]
        products = torch.cat([errors[:, [i]] * factor for i, factor in enumerate(factors)], 1)
        slow, fast = self.moves.contrasts(products), self._innovation_probes(products)
        outcomes = sum(reason.link != "input" for reason in reasons)

        def test(values: Tensor) -> Tensor:
            innovations, levels = self.frames.innovations(values), values[self.rows]
            found = episode_evidence(slow, levels, self.moves.blocks)
            found = found.maximum(_delayed(fast, innovations, 0))
            # A reward may be earned by a distance from the middle, or by the next observation.
            sizes = levels.abs_().sub_(levels.mean(0))
            more = episode_evidence(slow[:, :outcomes], sizes, self.moves.blocks)
            more = more.maximum(_delayed(fast[:, :outcomes], innovations, 1))
            return found.maximum(pad(more, (0, 0, 0, len(reasons) - outcomes)))

        passed = self._passing(self.data.taken, candidates, test, reasons)
        # An input that actions move, and that was not kept, copies an action or a kept input. It
        # correlates with the errors of an imperfect model, so only `_add_modelled` may keep it.
        passed = {column: why for column, why in passed.items() if column not in self.redundant}
        added = self._admit(self.data.taken, passed, test, len(candidates) * len(reasons))
        return added or self._add_modelled(candidates, errors, targets)

    def _add_modelled(self, candidates: Tensor, errors: Tensor, targets: list[Reason]) -> bool:
        """Keep the shortlisted input whose harmonics most improve a held-out fit of `errors`.

        For a strong but nonlinear effect, that takes far fewer episodes than a correlation does.
        """
        large = (errors.square().mean(0) > _NEGLIGIBLE).nonzero()[:, 0]
        if not len(large):
            return False
        errors, taken, moves = errors[:, large], self.data.taken, self.moves
        context = torch.cat([self._context(_HARMONICS, 2 * _HARMONICS)[0], self.actions], 1)
        probes = self._on_frames(moves.contrasts(_products(errors, context))).mT
        scores = [  # Of the values and their sizes, whose variance is about a third.
            ((probes @ part).square() + 3 * (probes @ part.abs()).square()).sum(0)
            for part in _among(taken, candidates).split(self.chunk, 1)
        ]
        ranked = candidates[torch.cat(scores).argsort(descending=True, stable=True)]
        tried = self._others(ranked)[:_WIDEST].tolist()
        # The correlation tests subtract each step's mean, so they cannot find the step itself.
        if self.data.steps.max() <= SHORT_HORIZON and len(candidates) == taken.shape[1]:
            tried.insert(0, STEP)
        values = self._columns(taken, tried)
        # Copies of the kept inputs would fill the shortlist, so they are left out.
        fresh = (
            _unexplained_by(self._columns(taken, self.kept), values).square().mean(0) > _NEGLIGIBLE
        )
        best, found = evidence_threshold(len(candidates) * len(large)), {}
        for index in fresh.nonzero()[:_SHORTLIST, 0].tolist():
            design = _products(_harmonics(values[self.rows, index], _HARMONICS), context)
            gains = moves.gain_evidence(
                errors, moves.held_out_errors(design, errors, 3), _NEGLIGIBLE
            )
            if gains.max() > best:
                best, found = float(gains.max()), {tried[index]: targets[large[gains.argmax()]]}
        self.kept |= found
        return bool(found)

    def _passing(
        self, inputs: Tensor, candidates: Tensor, test: Test, reasons: list[Reason]
    ) -> dict[int, Reason]:
        """The new candidates that pass `test`, each with its best probe's reason.

        They are sorted by roughness over evidence, so that an input comes before its noisy copies.
        """
        if not len(self._others(candidates)):
            return {}
        columns = _among(inputs, candidates)
        found = [test(part.contiguous()).max(0) for part in columns.split(self.chunk, 1)]
        best, probe = map(torch.cat, zip(*found, strict=True))
        new = torch.isin(candidates, self._others(candidates))
        threshold = evidence_threshold(len(candidates) * len(reasons))
        passed = ((best > threshold) & new).nonzero()[:, 0]
        roughness = columns[:, passed].diff(dim=0)[self.rows].square().mean(0)
        passed = passed[(roughness / best[passed]).argsort(stable=True)]
        return {int(candidates[index]): reasons[probe[index]] for index in passed}

    def _admit(
        self, inputs: Tensor, passed: dict[int, Reason], test: Test, tests: int, *known: Tensor
    ) -> bool:
        """Keep each of `passed` in turn, unless it is a noisy copy of what is already known.

        The kept inputs and `known` are regressed out of it. The residual must be autocorrelated, or
        pass `test` again, as one of so many `tests`.
        """
        before, waiting = len(self.kept), list(passed)
        given = torch.cat([self._columns(inputs, self.kept), *known], 1)
        left = _unexplained_by(given, inputs[:, waiting])
        while waiting:  # A test of a few columns costs no more than a test of one.
            batch = left[:, : 2 * _SHORTLIST]
            fresh, batch = batch.var(0) > EXPLAINED, standardized(batch)
            informative = (batch * batch.roll(1, 0))[self.data.steps > 0].mean(0) > 0.5
            if not (fresh & informative)[0] and fresh.any():
                informative |= test(batch).amax(0) > evidence_threshold(tests)
            first = (fresh & informative).nonzero()[:1, 0].tolist()
            done = first[0] + 1 if first else len(fresh)
            left = left[:, done:]
            for index in first:
                self.kept[waiting[index]] = passed[waiting[index]]
                left.addr_(batch[:, index], batch[:, index] @ left, alpha=-1 / len(batch))
            waiting = waiting[done:]
        return len(self.kept) > before

    def _others(self, candidates: Tensor) -> Tensor:
        return candidates[~torch.isin(candidates, torch.tensor(list(self.kept)))]

    def _columns(self, inputs: Tensor, columns: Iterable[int]) -> Tensor:
        index = torch.tensor(list(columns)).long()
        steps = standardized(self.data.steps[:, None].float())
        return torch.where(index == STEP, steps, inputs[:, index])

    def _latest(self, times: int | None = None) -> tuple[list[int], int]:
        """The latest kept inputs, and how many columns fit once multiplied so many `times`."""
        most = max(8, _WIDEST // (times or self.actions.shape[1]))
        return list(self.kept)[-most:], most

    def _context(self, harmonics: int, times: int | None = None) -> tuple[Tensor, list[int | None]]:
        """[n, c]: a constant and functions of the `_latest` inputs, and the input behind each."""
        latest, most = self._latest(times)
        count = min(harmonics, most // max(1, len(latest)))
        parts = [_harmonics(x[self.rows], count) for x in self._columns(self.data.taken, latest).mT]
        owners = [column for column, part in zip(latest, parts, strict=True) for _ in part.mT]
        return torch.cat([torch.ones(len(self.rows), 1), *parts], 1), [None, *owners]

    def _unexplained(self) -> tuple[Tensor, list[Reason]]:
        """[n, t]: the errors of a model of the reward, the end and each kept input's change."""
        data, latest = self.data, self._latest()[0]
        last = self.moves.steps == self.moves.steps.max()
        ends = data.terminated & ~(last & data.terminated[last].all())  # That is a time limit.
        outcomes = torch.stack([data.rewards, ends.to(data.rewards)], 1)
        changes = self._columns(data.inputs, latest).diff(dim=0)[self.rows]
        targets = torch.cat([standardized(outcomes).float(), standardized(changes)], 1)
        design = _products(self._context(_HARMONICS)[0], self.actions)
        fit = partial(self.moves.held_out_errors, ridge=0.01)
        errors, arrived = fit(design, targets), self.shown[self.rows + 1, None]
        if not arrived.all():  # Placeholders show no change, so changes are fitted without them.
            errors[:, 2:] = fit(design * arrived, targets[:, 2:] * arrived)
        reasons = [Reason("reward"), Reason("end"), *(Reason("input", each) for each in latest)]
        unexplained = (errors.square().mean(0) > _NEGLIGIBLE**3).nonzero()[:, 0]
        return errors[:, unexplained], [reasons[index] for index in unexplained]

    def _innovation_probes(self, series: Tensor) -> Tensor:
        """[n, c] → [N, c]: the innovations of `series`, as probes.

        They are white noise, so the test holds even where an input's innovations are not.
        """
        return self._on_frames(self.moves.contrasts(self.moves.innovations(series)))

    def _on_frames(self, series: Tensor) -> Tensor:
        """[n, c] → [N, c], with zeros at each episode's last observation."""
        frames = series.new_zeros(len(self.data.steps), series.shape[1])
        return frames.index_copy_(0, self.rows, series)


def _placeholders(episodes: Episodes) -> Tensor:
    """[N]: last observations that only repeat the one before, as in a log that has no others."""
    lasts = (episodes.steps.roll(-1) == 0).nonzero()[:, 0]
    copies = (episodes.inputs[lasts] == episodes.inputs[lasts - 1]).all(1)
    usual = copies & (2 * copies.sum() > len(copies))
    return torch.zeros_like(episodes.steps, dtype=torch.bool).index_put_((lasts,), usual)


def _among(inputs: Tensor, candidates: Tensor) -> Tensor:
    """The candidates' columns, with no copy where those are all."""
    return inputs if len(candidates) == inputs.shape[1] else inputs[:, candidates]


def _delayed(probes: Tensor, innovations: Tensor, lag: int) -> Tensor:
    """[m, c]: the evidence that the probes predict the innovations `lag` steps later."""
    return step_evidence(probes[: len(probes) - lag], innovations[lag:])


def _products(left: Tensor, right: Tensor) -> Tensor:
    return (left[:, :, None] * right[:, None]).flatten(1)


def _unexplained_by(given: Tensor, values: Tensor) -> Tensor:
    """The residuals of a linear fit of the standardised `values` to `given`."""
    return residuals(values, orthonormal(unit_columns(given)).float())


def _harmonics(values: Tensor, most: int) -> Tensor:
    """[n] → [n, at most `most`]: cosines of the values' ranks, with unit variance."""
    _, index, counts = values.unique(return_inverse=True, return_counts=True)
    ranks = (counts.cumsum(0) - counts / 2) / len(values)
    orders = torch.arange(1, min(most + 1, len(counts)))
    return standardized((math.pi * ranks[:, None] * orders).cos()[index])
