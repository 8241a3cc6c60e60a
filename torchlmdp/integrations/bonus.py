"""The elliptical bonus as a reward: the part that every host library's wrapper shares."""

from dataclasses import replace
from itertools import compress
from math import isfinite
from typing import Any, TypedDict

import torch
from gymnasium import spaces
from torch import Tensor

from torchlmdp.envs.observations import ObservationSpec, Space
from torchlmdp.errors import InputError, number, whole
from torchlmdp.features.base import Encoder, Featurizer, as_featurizer, require_features
from torchlmdp.features.declared import reading_layout, reads_the_step, require_reads
from torchlmdp.features.fourier import Fourier
from torchlmdp.heads.base import Head
from torchlmdp.heads.elliptical import EllipticalBonus, EpisodicBonus
from torchlmdp.matrices.columns import in_blocks

_DEFAULT_WIDTH = 64
_CALIBRATION_STEPS, _CALIBRATION_ENVS = 256, 4


class BonusOptions(TypedDict, total=False):
    """The keywords that each wrapper passes on to `RewardBonus`."""

    episodic: bool
    weight: float | None
    ridge: float | None
    normalize: bool
    seed: int


class RewardBonus(Head):
    """Follows `num_envs` environments, and pays each transition weight·√(φᵀΛ⁻¹φ).

    An Encoder scores the state arrived at, and a Featurizer the state and action left. The default
    is 64 Fourier features drawn from `seed`. Λ holds the earlier transitions of the same episode
    if `episodic`, and otherwise of all environments; `ridge` defaults to 0.1 and to 1 for those.
    `normalize` divides the bonus by its running mean. The default `weight` is half of the mean
    absolute reward, or of a hundredth of the largest reward if that is more.

    Once `frozen` is set, only an episodic Λ goes on changing. Eval mode does not do that, because
    TorchRL keeps every transform in it.
    """

    totals: Tensor
    steps: Tensor
    observations: Tensor
    sample: Tensor
    unscaled: Tensor
    _resizable = ("sample",)

    @torch.inference_mode(False)
    def __init__(
        self,
        space: Space,
        actions: spaces.Space,
        num_envs: int,
        featurizer: Encoder | Featurizer | None = None,
        *,
        episodic: bool = True,
        weight: float | None = None,
        ridge: float | None = None,
        normalize: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__()
        layout = ObservationSpec.of(space)
        if featurizer is not None:
            require_features(featurizer)
            layout = reading_layout(featurizer, layout)
        # A bonus takes any number of texts, by their hashes: a collision only merges two counts.
        self.space = replace(layout, vocabularies=())
        self.num_envs = whole("num_envs", num_envs)
        self.episodic, self.normalize = bool(episodic), bool(normalize)
        self.weight = None if weight is None else number("weight", weight)
        self.frozen = False
        self.default_features = featurizer is None
        if featurizer is None:
            featurizer = Fourier(self.space, _DEFAULT_WIDTH, seed=seed)
            # An agent's first steps fill a small part of the space. With features that fine, all
            # the rest would look equally new.
            featurizer._by_density = False
        self.featurizer, self._first_action = featurizer, _first_action(featurizer, actions)
        require_reads(featurizer, self.space)
        self._reads_step = reads_the_step(featurizer)
        self._blocks = featurizer.blocks if isinstance(featurizer, Featurizer) else 1
        ridge = (0.1 if episodic else 1.0) if ridge is None else ridge
        self.head = (
            EpisodicBonus(self.num_envs * self._blocks, featurizer.width, ridge)
            if episodic
            else EllipticalBonus(featurizer.width, ridge, blocks=self._blocks)
        )
        # Transitions, the sums of their raw bonuses and absolute rewards, and the largest reward.
        self.register_buffer("totals", torch.zeros(4, dtype=torch.float64))
        self.register_buffer("steps", torch.zeros(self.num_envs, dtype=torch.long))
        blank = torch.zeros(self.num_envs, *self.space.shape, dtype=self.space.dtype)
        self.register_buffer("observations", blank)
        self.register_buffer("sample", blank[:0].clone())
        unscaled = self.default_features or not featurizer.calibrated
        self.register_buffer("unscaled", torch.tensor(unscaled))
        self.to(featurizer.device)

    # State that was made in inference mode could not be changed outside it.
    @torch.inference_mode(False)
    @torch.no_grad()
    def start(self, observations: Tensor, mask: Tensor | None = None) -> None:
        """Begin episodes at `observations` [E, *shape], in all environments or those of `mask`."""
        mask = torch.ones_like(self.steps, dtype=torch.bool) if mask is None else mask
        mask = mask.to(self.steps.device)
        self.observations[mask] = observations.to(self.observations)[mask]
        self.steps[mask] = 0
        if isinstance(self.head, EpisodicBonus):
            self.head.reset(mask.repeat_interleave(self._blocks))

    @torch.inference_mode(False)
    @torch.no_grad()
    def step(
        self, actions: Any, successors: Tensor, rewards: Any, ended: Any, live: Tensor | None = None
    ) -> Tensor:
        """Pay and then count one transition of each environment, or of those in `live` → [E].

        `successors` are the true next observations, before any reset. `rewards` is an array or a
        tensor of the true ones.
        """
        successors = successors.to(self.observations)
        live = None if live is None else live.to(self.steps.device)
        rows, blocks = self._rows(self.observations, actions, successors, self.steps, ended)
        raw = self._visit(rows, blocks, live)
        if live is None:
            self.observations.copy_(successors)
            self.steps.add_(1)
        else:
            self.observations[live] = successors[live]
            self.steps.add_(live)
        if not self.frozen:
            self._tally(raw, rewards.ravel().tolist(), live)
            if self.unscaled:
                self._calibrate()
        return raw * self._scale()

    def forward(
        self, observations: Tensor, actions: Any, successors: Tensor, steps: Tensor, ended: Any
    ) -> Tensor:
        """What n stored transitions would be paid now, by a bonus that is not episodic → [n]."""
        given = observations.to(self.observations), actions, successors.to(self.observations)
        return self._score(*self._rows(*given, steps.to(self.steps), ended)) * self._scale()

    def _rows(
        self, observations: Tensor, actions: Any, successors: Tensor, steps: Tensor, ended: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Each transition's features [n, width] in float64, and its block if there are several."""
        featurizer, chosen = self.featurizer, None
        if isinstance(featurizer, Featurizer):
            chosen = torch.as_tensor(actions).to(steps).flatten() - self._first_action
        elif self._reads_step:
            # Features need not exist past the horizon, so an episode's last state keeps its step.
            steps = steps + ~torch.as_tensor(ended, device=steps.device).flatten()

        def read(rows: Tensor | slice, step: int) -> Tensor:
            if isinstance(featurizer, Featurizer) and chosen is not None:
                return featurizer.taken(observations[rows], chosen[rows], step).double()
            return featurizer(successors[rows], step).double()

        if self._reads_step:
            features = self.totals.new_empty(len(steps), featurizer.width)
            for step in steps.unique().tolist():
                features[steps == step] = read(steps == step, step)
        else:
            features = read(slice(None), 0)
        return features, chosen if self._blocks > 1 else None

    def _score(self, rows: Tensor, blocks: Tensor | None) -> Tensor:
        if blocks is None:
            return self.head(rows)
        return self.head(rows[:, None]).gather(1, blocks[:, None])[:, 0]

    def _visit(self, rows: Tensor, blocks: Tensor | None, live: Tensor | None) -> Tensor:
        """Score the live rows, and then add them to Λ. A row of zeros does neither."""
        rows = rows if live is None else torch.where(live[:, None], rows, 0)
        if not isfinite(rows.sum()):
            index = int(rows.isfinite().all(1).int().argmin())
            raise InputError(
                "An observation, or the featurizer, gave a NaN or infinite value at step "
                f"{int(self.steps[index])} of environment {index}."
            )
        if isinstance(self.head, EpisodicBonus):
            spread = in_blocks(rows, blocks, self._blocks).view(-1, rows.shape[1])
            raw = self.head.visit(spread)
            return raw if blocks is None else raw.view(len(rows), -1).sum(1)
        raw = self._score(rows, blocks)
        if not self.frozen:
            self.head.update(rows, blocks)
        return raw

    def _tally(self, raw: Tensor, rewards: list[float], live: Tensor | None) -> None:
        counted = rewards if live is None else compress(rewards, live.tolist())
        sizes = [abs(reward) for reward in counted]
        count, paid, earned, largest = self.totals.tolist()
        earned += sum(sizes)
        if not isfinite(earned):
            index = next((i for i, size in enumerate(sizes) if not isfinite(size)), 0)
            step = int((self.steps if live is None else self.steps[live])[index]) - 1
            raise InputError(f"The environment gave a NaN or infinite reward at step {step}.")
        totals = count + len(sizes), paid + float(raw.sum()), earned, max([largest, *sizes])
        self.totals.copy_(torch.tensor(totals, dtype=torch.float64))

    def _scale(self) -> float:
        count, paid, earned, largest = self.totals.tolist()
        weight = self.weight
        if weight is None:
            # At a discount of 0.99, collecting the bonus for ever stays worth less than a rare
            # reward that ends the episode. Until one is seen, it is taken to be 1.
            weight = max(earned / max(count, 1), (largest or 1) / 100) / 2
        return weight * count / paid if self.normalize and paid else weight

    def _calibrate(self) -> None:
        """Gather the first observations, and then fix the features' scale from them."""
        latest = self.observations[:_CALIBRATION_ENVS]
        self.sample = torch.cat([self.sample, latest])
        if len(self.sample) < _CALIBRATION_STEPS * len(latest):
            return
        if self.default_features and isinstance(self.featurizer, Fourier):
            changed = self.featurizer.rescale(self.sample)  # This also overrules loose bounds.
        else:
            changed = not self.featurizer.calibrated
            self.featurizer.calibrate(self.sample)
        if changed:
            self.head.reset()
            self.totals.zero_()
        self.sample, self.unscaled = self.sample[:0].clone(), torch.zeros_like(self.unscaled)


def _first_action(featurizer: Encoder | Featurizer, actions: spaces.Space) -> int:
    if isinstance(featurizer, Encoder):
        return 0
    if not isinstance(actions, spaces.Discrete):
        raise InputError(
            f"featurizer reads the action, so it needs Discrete actions, not {actions}. "
            "Give an Encoder, which reads the state alone."
        )
    as_featurizer(featurizer, int(actions.n))  # Refuses one for another number of actions.
    return int(actions.start)
