"""Training one network of a learned encoder, along a path of penalty strengths."""

import copy
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchlmdp.features.gate import Gate
from torchlmdp.features.learned import Learned
from torchlmdp.heads.ridge import RidgeQ
from torchlmdp.selection.dynamics import CERTAIN
from torchlmdp.selection.stepwise import select
from torchlmdp.training.descent import Descent
from torchlmdp.training.prediction import (
    directions,
    explained,
    predicted,
    significant,
    standardised,
    whitened,
)
from torchlmdp.training.samples import Sample

_ROUND = 20  # Updates between evaluations on the held-out transitions.
_PATIENCE = 2  # Rounds without progress, after which training stops.
_PROGRESS = 0.01  # The least rise in the held-out score that counts as progress.
_BATCH_ENTRIES = 2**17
_LEAST_SHARE = 0.1  # The least weight of a target in the loss.
_GATED_RIDGE = 0.1  # The heads' ridge for each transition, where the outputs are gated.
_RELAXED = 0.25  # The share of the weight decay that `_refine` trains with.
_WEAKEST, _STRONGEST, _RATIO = 0.01, 3.0, 3.0  # The geometric grid of penalty strengths.
_TRIALS, _TRIAL_EVERY, _SIMILAR_SCORE = 3, 16, 0.7  # See `_worth_refining`.
_SLACK = 0.03  # The share of the best held-out score that a sparser network may give up.


@dataclass(frozen=True)
class PathPoint:
    """One strength of the penalty, with the gate's `group_norms` after training at it.

    `score` sums the square of the held-out R² over the reward and the predictable directions of
    the next state. `chosen` marks the point whose weights the network kept.
    """

    strength: float
    score: float
    group_norms: Tensor | None
    chosen: bool = True


class Trainer:
    """Trains the network in `slot` so that ψ(x), crossed with the action, predicts what follows.

    With `newest`, the last sample is of a step that was just explored, and counts the most.
    """

    def __init__(
        self,
        encoder: Learned,
        slot: int,
        samples: list[Sample],
        num_actions: int,
        generator: torch.Generator,
        newest: bool,
    ) -> None:
        self._encoder, self._slot, self._net = encoder, slot, encoder.nets[slot]
        self._samples, self._generator = samples, generator
        self._head = RidgeQ(encoder.width + 1, blocks=num_actions).to(encoder.device)
        # The heads are fitted to each batch, so a small one would mostly teach chance patterns.
        self._batch_size = max(512, min(1024, _BATCH_ENTRIES // encoder.space.size))
        self._mask: Tensor | None = None  # The inputs that the first layer may read.
        self._newest, self._noise = newest, torch.zeros(0)
        self._sample_weights = torch.ones(len(samples))  # How often each gives a batch.
        self._sample_weights[-1] += len(samples) * newest
        self._gains = torch.zeros(0)  # The last evaluation's score, by held-out transition.

    def fit(self) -> list[PathPoint]:
        """Train the network. Returns a point for each penalty strength that was tried."""
        encoder, reopened = self._encoder, self._reopen()
        if encoder.penalty is not None and encoder.strength is None:
            path = self._follow_path(reopened)
        else:
            first = self._train(encoder.strength or 0.0)
            path = [first]
            if self._worth_refining(first.score):
                path = [self._refine(first)]
                encoder.sufficed[self._slot] = first.score if path[0] is first else -math.inf
        encoder.strengths[self._slot] = next(point.strength for point in path if point.chosen)
        return path

    @torch.no_grad()
    def _reopen(self) -> bool:
        """Open the closed gates that may matter now, though earlier data did not need them.

        The weights behind a closed gate decay, so no gradient would ever open it.
        """
        net, opened = self._net, False
        for side, entries in net.sides().items() if isinstance(net, Gate) else ():
            closed = entries.weight == 0
            testable = side == "inputs" and self._encoder.inputs == "vector"
            if testable and closed.any() and not closed.all():
                missed = torch.cat([*map(self._missed, self._samples)])
                places = entries.source(torch.arange(len(closed), device=closed.device))
                closed &= torch.isin(entries.groups, entries.groups[torch.isin(places, missed)])
            entries.weight.masked_fill_(closed, 1)
            opened |= bool(closed.any())
        return opened

    def _missed(self, sample: Sample) -> Tensor:
        """The inputs that predict the network's residuals on `sample`."""
        self._evaluate_and_retarget(sample)
        assert sample.targets is not None
        fit = slice(sample.fitted)
        inputs, actions, targets = sample.inputs[fit], sample.actions[fit], sample.targets[fit]
        errors = targets - predicted(self._head, self._codes(inputs), actions, targets)
        return select(inputs, errors, actions, strictness=CERTAIN).columns

    def _follow_path(self, afresh: bool) -> list[PathPoint]:
        """Raise the strength until prediction suffers, and keep the sparsest good network.

        It starts near the last strength or, `afresh`, at one that leaves new inputs time to grow.
        """
        last = float(self._encoder.strengths[self._slot])
        strength = _WEAKEST if afresh or math.isnan(last) else max(_WEAKEST, last / _RATIO**2)
        path: list[PathPoint] = []
        states, best, before = [], 0.0, copy.deepcopy(self._net.state_dict())
        while not path or (strength <= _STRONGEST and path[-1].score > best / 2):
            path.append(self._train(strength))
            states.append(copy.deepcopy(self._net.state_dict()))
            best, strength = max(best, path[-1].score), strength * _RATIO
        # The action alone can earn most of the score. But a network with every gate closed could
        # not explore, and so would never get the data that shows which inputs matter.
        scores = [p.score if p.group_norms is None or p.group_norms.any() else 0.0 for p in path]
        best = max(scores)
        chosen = max((i for i, s in enumerate(scores) if s > (1 - _SLACK) * best), default=0)
        self._net.load_state_dict(states[chosen] if best > 0 else before)
        return [replace(point, chosen=index == chosen) for index, point in enumerate(path)]

    def _worth_refining(self, score: float) -> bool:
        """Whether to try `_refine`, which triples the cost.

        It is skipped if it did not help at the last `_TRIALS` steps that tried it, and `score` is
        not far below theirs. Every `_TRIAL_EVERY`th step tries it regardless.
        """
        encoder = self._encoder
        if encoder.penalty is not None or encoder.inputs != "vector" or encoder.shared:
            return False
        earlier = encoder.sufficed[: self._slot]
        recent = earlier[~earlier.isnan()][-_TRIALS:]
        if len(recent) < _TRIALS or recent.isinf().any() or self._slot % _TRIAL_EVERY == 0:
            return True
        return score < _SIMILAR_SCORE * float(recent.min())

    def _refine(self, best: PathPoint) -> PathPoint:
        """Try less weight decay, on all inputs and then on selected ones, and keep what helps.

        One step's samples are few. Strong decay suits a state that is spread over many inputs,
        weak decay one that needs the hidden layer, and selection one that is in a few of many.
        """
        sample, first, gains = self._samples[0], next(self._net.parameters()), self._gains
        for screened in (False, True):
            state, fit = copy.deepcopy(self._net.state_dict()), slice(sample.fitted)
            if screened:
                assert sample.targets is not None
                found = select(sample.inputs[fit], sample.targets[fit], sample.actions[fit]).columns
                if first.shape[1:] != sample.inputs.shape[1:] or not (
                    first.requires_grad and len(found)
                ):
                    break
                self._mask = first.new_zeros(first.shape[1]).index_fill(0, found, 1)
            point = self._train(0.0, _RELAXED, best.score)
            change = self._gains - gains
            if change.mean() > _SLACK * best.score + 2 * change.std() / math.sqrt(len(change)):
                best, gains = point, self._gains
            else:
                self._net.load_state_dict(state)
        return best

    def _train(self, strength: float, decay: float = 1.0, best: float = -math.inf) -> PathPoint:
        """Train until the held-out score stops rising, or fails to pass `best`."""
        encoder, net = self._encoder, self._net
        descent = Descent([encoder], self._slot, decay=decay)
        for penalty in descent.penalties.values():
            penalty.strength = strength
        if (mask := self._mask) is not None:
            first = next(net.parameters()).data
            descent.optimizer.register_step_post_hook(lambda *_: first.mul_(mask))  # type: ignore[arg-type]
        stale = 0
        for _ in range(math.ceil(encoder.updates / _ROUND)):
            descent.run(self._loss, _ROUND)
            score = self._score()
            stale = 0 if score > best + _PROGRESS else stale + 1
            best = max(best, score)
            if stale == _PATIENCE:
                break
        return PathPoint(strength, score, net.group_norms() if isinstance(net, Gate) else None)

    def _score(self) -> float:
        """The mean held-out score. Without `newest`, batches then favour predictable samples."""
        scores = list(
            map(self._evaluate_and_retarget, self._samples[-2:] if self._newest else self._samples)
        )
        if not self._newest:  # Steps where nothing can be predicted would only add noise.
            self._sample_weights = torch.tensor(scores) + _PROGRESS
        return sum(scores) / len(scores)

    def _loss(self) -> Tensor:
        """Minus the variance that ridge heads on the codes explain, in one random batch."""
        sample = self._samples[
            int(torch.multinomial(self._sample_weights, 1, generator=self._generator))
        ]
        if sample.targets is None:
            self._evaluate_and_retarget(sample)
        assert sample.targets is not None
        rows = torch.randperm(sample.fitted, generator=self._generator)[: self._batch_size]
        rows = rows.to(sample.inputs.device)
        targets = sample.targets.index_select(0, rows)
        if self._encoder.shared:  # It encodes the next state too, and those codes are also targets.
            arrived = self._net(self._jittered(sample.next_inputs.index_select(0, rows), sample))
            targets = torch.cat([targets, whitened(arrived, sample.going[rows])], 1)
        codes = self._net(self._jittered(sample.inputs.index_select(0, rows), sample))
        head = self._head
        if isinstance(self._net, Gate) and self._net.outputs is not None:
            # Without a ridge the heads undo any scale, so the penalty would close every gate.
            blocks, dim = head.weights.shape
            head = RidgeQ(dim, _GATED_RIDGE * len(rows) / blocks, blocks=blocks)
        return -explained(head, codes, sample.actions[rows], targets)

    def _jittered(self, inputs: Tensor, sample: Sample) -> Tensor:
        """Add noise to `inputs` in place, against overfitting: more when samples are fewer."""
        if self._encoder.inputs != "vector":
            return inputs
        count = inputs.shape[1] if self._mask is None else float(self._mask.sum())
        level = min(0.5, 2 * math.sqrt(count / sample.fitted))
        # A window on stored noise is as good as fresh draws, which would take a fifth of the time.
        size = inputs.numel()
        if len(self._noise) < 2 * size:
            self._noise = torch.randn(2 * size, generator=self._generator).to(inputs)
        start = int(torch.randint(len(self._noise) - size, (), generator=self._generator))
        return inputs.add_(self._noise[start : start + size].view_as(inputs), alpha=level)

    @torch.no_grad()
    def _evaluate_and_retarget(self, sample: Sample) -> float:
        """Return the held-out score, and set `sample.targets` to what proved predictable.

        The reward and the termination are always targets. Most directions of the next observation
        are noise, which the network would only overfit.
        """
        fit, held = slice(sample.fitted), slice(sample.fitted, None)
        codes = self._codes(sample.inputs)
        best = directions(self._head, codes[fit], sample.actions[fit], sample.arrivals[fit])
        fixed = torch.cat([sample.outcomes, standardised(sample.arrivals @ best, sample.going)], 1)
        targets = fixed
        if self._encoder.shared:
            targets = torch.cat([fixed, whitened(self._codes(sample.next_inputs), sample.going)], 1)
        errors = targets - predicted(self._head, codes, sample.actions, targets, sample.fitted)
        gains = (targets.square() - errors.square())[held]
        predictable = significant(gains)
        useful = predictable[: fixed.shape[1]] | ~predictable.any()
        useful[: sample.outcomes.shape[1]] = True
        # Targets are weighted by their R², since a network would overfit a noisy one.
        shares = gains.mean(0).clamp(_LEAST_SHARE, 1)
        sample.targets = (fixed * shares[: fixed.shape[1]].sqrt())[:, useful]
        self._gains = gains[:, predictable] @ shares[predictable]
        return float(self._gains.mean())

    def _codes(self, inputs: Tensor) -> Tensor:
        return torch.cat([self._net(part) for part in inputs.split(self._batch_size)])
