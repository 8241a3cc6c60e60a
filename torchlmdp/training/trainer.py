"""Training one network of a learned encoder, along a path of penalty strengths."""

import copy
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchlmdp.features.gate import Gate
from torchlmdp.features.learned import Learned
from torchlmdp.heads.ridge import RidgeQ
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
_WEAKEST, _STRONGEST, _RATIO = 0.01, 3.0, 3.0  # The geometric grid of penalty strengths.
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
        self._newest = newest
        self._sample_weights = torch.ones(len(samples))  # How often each gives a batch.
        self._sample_weights[-1] += len(samples) * newest

    def fit(self) -> list[PathPoint]:
        """Train the network. Returns a point for each penalty strength that was tried."""
        encoder = self._encoder
        if encoder.penalty is not None and encoder.strength is None:
            path = self._follow_path()
        else:
            path = [self._train(encoder.strength or 0.0)]
        encoder.strengths[self._slot] = next(point.strength for point in path if point.chosen)
        return path

    def _follow_path(self) -> list[PathPoint]:
        """Raise the strength until prediction suffers, and keep the sparsest good network.

        The path starts with every gate open, since new data may need what earlier data did not.
        """
        for gates in self._net.sides().values() if isinstance(self._net, Gate) else ():
            gates.weight.data.masked_fill_(gates.weight == 0, 1)
        strength = _WEAKEST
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

    def _train(self, strength: float) -> PathPoint:
        """Train until the held-out score stops rising."""
        encoder, net = self._encoder, self._net
        descent = Descent([encoder], self._slot)
        for penalty in descent.penalties.values():
            penalty.strength = strength
        best, stale = -math.inf, 0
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
        """`inputs` plus noise that grows with their number for each sample.

        Without it, a network memorises one step's few samples, and a long lock loses a state.
        """
        if self._encoder.inputs != "vector":
            return inputs
        level = min(0.5, 2 * math.sqrt(inputs.shape[1] / sample.fitted))
        return inputs + level * torch.randn(inputs.shape, generator=self._generator).to(inputs)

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
        return float((gains[:, predictable] @ shares[predictable]).mean())

    def _codes(self, inputs: Tensor) -> Tensor:
        return torch.cat([self._net(part) for part in inputs.split(self._batch_size)])
