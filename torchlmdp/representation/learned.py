"""Features that are learned so that action values are linear in them."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.steps import StepData
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed, Encoder
from torchlmdp.features.beside import BesideInputs
from torchlmdp.features.gate import Gate
from torchlmdp.features.learned import Learned, learned_parts
from torchlmdp.features.observed import Identity
from torchlmdp.features.selected import Selected
from torchlmdp.heads.linear import Ridge
from torchlmdp.heads.lsvi import LSVIHead
from torchlmdp.heads.regression import Linear, NextActions
from torchlmdp.heads.values import Confidence, FittedQ
from torchlmdp.matrices.rows import Rows
from torchlmdp.planning.exploration import Exploration
from torchlmdp.planning.reward_scale import terminal_value
from torchlmdp.planning.schedule import Settings
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.representation.base import Replan, Representation, Traits, Update
from torchlmdp.representation.relevance import AFFORDABLE
from torchlmdp.training.values import TRACE, Replay, ValueTrainer, needs_twins

_FIRST_STEPS = 400  # Of uniform play.
# The head's ridge rises by 1 with so many transitions times actions: the trained layer improves
# with the former, and with the latter a maximum gains more by the head's errors.
_RIDGE_ROWS = 2000
# λ where actions of many entries can end episodes. A fall comes long after its cause, and
# each step of bootstrapping on the way back adds the errors of all those entries' maxima.
_LONG_TRACE = 0.9
_USUAL_COSTS = 0.9  # The quantile of recent costs up to which a step counts in full.


class LearnedFeatures(Representation):
    """The features of an `encoder` with `Learned` parts, for one head that serves all steps.

    Each update trains the network. The head then starts from the trainer's linear layer, and is
    shrunk towards it. Behind a selection, the network reads the kept inputs alone, and with the
    selection's clock, `spec.horizon` ends each episode.
    """

    def __init__(
        self, spec: EnvSpec, settings: Mapping[str, float], encoder: Any, generator: torch.Generator
    ) -> None:
        self.spec, self._settings = spec, settings
        behind = isinstance(encoder, Selected) and not _trainable(encoder.inputs)
        learned = encoder.then if behind else encoder
        network = BesideInputs(learned, _ungated_inputs(_trainable(learned)[0])).to(encoder.device)
        self._selection, self._clock = encoder if behind else None, behind and encoder.clock
        whole: Encoder = network
        if behind:
            whole = Selected(encoder.inputs, encoder._kept.tolist(), network, encoder.clock)
        self.featurizer = Crossed(whole, spec.num_actions).to(encoder.device)
        self.trainer = ValueTrainer(network, spec, generator)
        self._replay: Any = None
        self._unread = 0

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return bool(self.trainer.steps)

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return self._traits_at(int(self.trainer.steps))

    def _traits_at(self, steps: int) -> Traits:
        """After n steps, the effective horizon 1 / (1 − γ) is 0.7·√n, clipped to [20, 200].

        On little data, a long one only adds up errors. An episode that no mishap ends is cut beyond
        that horizon, since a poor policy would fill the data with one, such as lying on its back.
        """
        discount = self._settings.get("discount", 1 - 1 / min(max(0.7 * steps**0.5, 20), 200))
        ridge = max(1, steps) * self.spec.num_actions / _RIDGE_ROWS
        settings = Settings(1.0, ridge, discount, growth=0.05, explore=0.5, race=0.1)
        exploration = Exploration(0.1 / self.trainer.layer.entries, max(100, 1.5 / (1 - discount)))
        traits = Traits(
            settings, exploration, clock=self._clock, pessimism=0, sweeps=1, trace=TRACE
        )
        return traits.given(self._settings)

    def waits(self, dataset: Dataset) -> bool:
        return dataset.transitions < _FIRST_STEPS

    def update(self, dataset: Dataset, replan: Replan) -> Update:
        if not self.featurizer.calibrated:
            self.featurizer.calibrate(dataset.sample().to(self.featurizer.device))
        replay = self._read(dataset)
        discount = self._traits_at(dataset.transitions).settings.discount
        terminal = 0.0 if self._clock else terminal_value(dataset, discount)
        trace = _LONG_TRACE if needs_twins(self.spec) and self._has_mishaps(dataset) else TRACE
        error = self.trainer.fit(replay, discount, terminal, trace)
        update = Update(True, {"representation/value_loss": error})
        if norms := [x.group_norms() for x in self.trainer.modules() if isinstance(x, Gate)]:
            update.scalars["representation/open_groups"] = int(torch.cat(norms).count_nonzero())
            update.histograms["representation/group_norms"] = torch.cat(norms).cpu()
        return update

    def regressors(self, dataset: Dataset, share: bool) -> list[Linear]:
        replay, actions = self._read(dataset), self.spec.num_actions
        features, ridge = self.trainer.features(replay.inputs), self.traits.settings.ridge
        smooth = self.spec.terms is not None and self.spec.terms.smooth
        if smooth and "ridge" not in self._settings and not self._has_mishaps(dataset):
            ridge *= _RIDGE_ROWS  # Advantages are then so small that a refit's errors drown them.
        regressor = Ridge(features[:, None], replay.rows, actions, ridge, replay.next_actions)
        regressor.prior, regressor.successors = self.trainer.layer.weights(), replay.successors
        return [regressor]

    def head(self) -> LSVIHead:
        head, layer = super().head(), self.trainer.layer
        head.fits.append(FittedQ(Confidence(layer.centre), pad(layer.weights(), (0, 1))))
        return head

    def policy(self, head: LSVIHead, frozen: bool) -> ValuePolicy:
        policy = super().policy(head, frozen)
        if not self._clock:
            return policy
        return ValuePolicy(self.spec, policy.featurizer, [*head.fits] * self.spec.horizon)

    def state(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return copy.deepcopy(parts | {"intended": self.trainer.intended})

    def restore(self, state: Mapping[str, Any]) -> None:
        self._replay, self._unread = None, 0
        self.trainer.intended = state.get("intended", self.trainer.intended[:0])
        for name, part in self._parts().items():
            part.load_state_dict(copy.deepcopy(state[name]))

    def _has_mishaps(self, dataset: Dataset) -> bool:
        """Whether anything but a clock has ended an episode."""
        ended, early = dataset.column("terminated"), dataset.column("steps") < dataset.depth - 1
        return bool((ended & early).any())

    def _parts(self) -> dict[str, Any]:
        adam = self.trainer.descent.optimizer
        return {"featurizer": self.featurizer, "trainer": self.trainer, "adam": adam}

    def _read(self, dataset: Dataset) -> Replay:
        """The transitions, with what the network reads of each state."""
        chunks, known = range(self._unread, len(dataset.chunks)), self._replay
        if not chunks:
            return known
        data, selection = StepData(dataset, self.featurizer, None, chunks), self._selection
        inputs = data.read("states", lambda x, _: selection.narrowed(x, 0) if selection else x)
        rows = data.rows
        if known is not None:
            inputs, rows = torch.cat([known.inputs, inputs]), Rows.joined(known.rows, rows)
        if self._clock:  # With the step in view, nothing lies beyond the horizon.
            steps = dataset.column("steps").to(inputs.device)
            rows = rows._replace(after=rows.after.masked_fill(steps >= self.spec.horizon - 1, -1))
            going = rows.after >= 0
            inputs[rows.after[going], -1] = steps[going].to(inputs) + 1
            inputs[rows.starts(self.spec.num_actions), -1] = steps.to(inputs)
        legal = StepData(dataset, self.featurizer, None).legal()
        arrivals = NextActions(legal, terms=self.spec.terms)
        successors = dataset.successors().to(inputs.device)
        rows = rows._replace(counts=_precisions(rows.rewards, successors))
        # A λ-return is biased towards the policy that played it, and old policies are the worst.
        # So a transition is drawn in proportion to the data so far when it arrived.
        sizes = torch.tensor([len(chunk) for chunk in dataset.chunks])
        recency = sizes.cumsum(0).repeat_interleave(sizes).double()
        self._replay = Replay(rows, inputs, recency, arrivals, successors)
        self._unread = chunks.stop
        return self._replay


def _precisions(rewards: Tensor, successors: Tensor) -> Tensor:
    """[n]: weights of mean 1 that let small costs near a goal count beside large ones far from it.

    A step's error is taken to grow with its cost: the gap between the best reward and that of the
    step before, since its own reward would bias the fit towards good luck. Costs that the later
    half of the data still often meets count in full, because the policy has to get through them.
    """
    gaps, going = rewards.max() - rewards, successors >= 0
    recent = gaps[len(gaps) // 2 :]
    if not len(recent := recent[recent > 0]):
        return torch.ones_like(gaps)
    usual = recent.kthvalue(math.ceil(_USUAL_COSTS * len(recent))).values
    before = torch.zeros_like(gaps).index_put((successors[going],), gaps[going])
    weights = (before / usual).clamp(min=1) ** -2
    return weights / weights.mean()


def _trainable(encoder: Encoder) -> list[Learned]:
    return [part for part in learned_parts(encoder) if not part.fixed]


def _ungated_inputs(part: Learned) -> Encoder | None:
    """The inputs that stay beside the features, if they are few: any that no gate can close."""
    inputs, network = Identity(part.space).to(part.device), part.nets[0]
    if inputs.width > AFFORDABLE or part.inputs == "image":
        return None
    if not isinstance(network, Gate) or network.inputs is None:
        return inputs
    # Behind a selection, the inputs that passed a test come first, and the others start closed.
    closed = (network.inputs.weight.flatten() == 0).nonzero()
    return Selected(inputs, range(int(closed[0]))) if len(closed) and closed[0] else None
