"""Two baselines that run fitted Q-iteration with a Lasso at each step."""

import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchlmdp.algorithms.base import Algorithm, Progress
from torchlmdp.data.steps import StepData
from torchlmdp.envs.base import Environment
from torchlmdp.errors import number
from torchlmdp.features.base import Encoder, Featurizer
from torchlmdp.heads.iteration import best_values
from torchlmdp.heads.values import Confidence, FittedQ
from torchlmdp.matrices.columns import centre_and_spread
from torchlmdp.policies.base import Policy, UniformPolicy
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.solvers import lasso


class _LassoLearner(Algorithm):
    """Its policy is greedy on a fit to all that it has stored, unless it has committed to one."""

    _committed: ValuePolicy | None = None

    def _prepare(self, strength: float) -> None:
        self._strength = number("strength", strength, above=True)
        self._require_fixed_features()
        # Every observation is stored. A Lasso holds one step's features and a standardised copy.
        self._require_room(frames=self.spec.horizon + 1, rows=2)

    @property
    def policy(self) -> ValuePolicy:
        return self._committed or self._fit(beta=0)

    def selected(self) -> dict[int, list[str]]:
        steps = enumerate(self.policy.columns or ())
        return {step: [*map(self.featurizer.name, columns.tolist())] for step, columns in steps}

    def _fit(self, beta: float) -> ValuePolicy:
        """With `beta`, the values are optimistic, and clipped to the best target."""
        featurizer, heads, columns, values = copy.deepcopy(self.featurizer).eval(), [], [], None
        for step in reversed(range(self.dataset.depth)):
            data = StepData(self.dataset, featurizer, step)
            targets = data.targets(values)
            weights = _weights(data, targets, self._strength, beta)
            columns.append(kept := weights[:, :-1].any(0).nonzero().squeeze(1))
            confidence = Confidence(top=float(targets.max()) if beta else math.inf)
            heads.append(FittedQ(confidence, torch.cat([weights[:, kept], weights[:, -1:]], 1)))
            values = best_values(heads[-1](data.states(kept)), data.next_actions)
            values = values.clamp(*targets.aminmax())
        return ValuePolicy(self.spec, featurizer, heads[::-1], columns[::-1])


class LassoFQI(_LassoLearner):
    """Lasso fitted Q-iteration (after Hao, Lattimore, Szepesvári and Wang, 2021).

    It explores for the share `explore` of the budget, fits once, and commits for the rest. It needs
    the features to be well conditioned under `behaviour`, which is uniform by default. The penalty
    is `strength`·σ·√(2·log(2d)/n), where σ is the spread of the targets.

    Departures: every step's fit uses all the episodes, where the analysis gives each its own fold,
    and the penalty follows the targets' spread instead of its bound, H.
    """

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
        strength: float = 0.5,
        explore: float = 1.0,
        behaviour: Policy | None = None,
    ) -> None:
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        share = number("explore", explore, 0, 1, above=True)
        self._exploring = math.ceil(share * self.sampler.budget)
        self._behaviour = behaviour or UniformPolicy(self.spec)
        self._prepare(strength)

    def run(self) -> Iterator[Progress]:
        self._calibrate()
        sampler, horizon = self.sampler, self.spec.horizon
        while sampler.remaining:
            batch = min(math.ceil(sampler.budget / 8), sampler.remaining)
            if (left := self._exploring - sampler.episodes) > 0:
                rollout = sampler.rollout(self._behaviour, min(batch, left))
                self.dataset.add(rollout.chunks)
            else:
                self._committed = self.policy
                rollout = sampler.rollout(self._committed, batch, keep_from=horizon)
            yield Progress(whole_episodes=rollout)


class EpochLasso(_LassoLearner):
    """Epoch-wise optimistic Lasso (after Zhu, Wang and Lee, 2023).

    It refits each time that the episodes double, after a uniform first epoch. The bonus is
    `beta`·√(2·log(2d)/n) times the targets' range, and `strength` is as in `LassoFQI`. A bonus that
    is the same in every state leads nowhere in particular, so every policy must be exploratory.

    Departures: the bonus is the Lasso's error rate, with no confidence set behind it; values are
    clipped to the best target seen; and the final policy is a last fit without the bonus.
    """

    def __init__(
        self,
        env: Environment,
        featurizer: Encoder | Featurizer,
        episodes: int | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
        strength: float = 0.5,
        beta: float = 0.3,
    ) -> None:
        super().__init__(env, featurizer, episodes, seed, steps=steps)
        self._beta = number("beta", beta)
        self._prepare(strength)

    def run(self) -> Iterator[Progress]:
        self._calibrate()
        sampler = self.sampler
        while sampler.remaining:
            epoch = min(max(sampler.episodes, 8 * self.spec.num_actions), sampler.remaining)
            rollout = sampler.rollout(self._fit(self._beta), epoch)
            self.dataset.add(rollout.chunks)
            yield Progress(whole_episodes=rollout)


def _weights(data: StepData, targets: Tensor, strength: float, beta: float) -> Tensor:
    """[blocks, width + 1]: a Lasso for each block, raised by `beta` times its rate of error."""
    featurizer, features, blocks = data.featurizer, data.features(), data.blocks
    weights = targets.new_zeros(featurizer.blocks, featurizer.width + 1)
    for block in range(featurizer.blocks):
        rows = slice(None) if blocks is None else blocks == block
        block_targets = targets[rows]
        rate = math.sqrt(2 * math.log(2 * featurizer.dim) / max(1, len(block_targets)))
        if len(block_targets) > 1 and block_targets.std() > 0:
            weights[block] = _regression(features[rows], block_targets, strength * rate)
        else:
            weights[block, -1] = (block_targets if len(block_targets) else targets).mean()
        weights[block, -1] += beta * rate * (targets.max() - targets.min())
    return weights


def _regression(features: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """[d + 1]: a Lasso on standardised columns and targets, in the given units. Intercept last."""
    mean, spread = centre_and_spread(features)
    scale = float(targets.std())
    fit = lasso(
        (features - mean) / spread, (targets - targets.mean()) / scale, alpha=penalty, tol=1e-4
    )
    slopes = fit.weights * scale / spread
    return torch.cat([slopes, (targets.mean() - slopes @ mean.double())[None]])
