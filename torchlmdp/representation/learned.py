"""Features that are learned so that values, rewards and the next inputs are linear in them."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.rows import NextActions, Rows
from torchlmdp.data.steps import StepData
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed, Encoder, finite
from torchlmdp.features.beside import BesideInputs
from torchlmdp.features.gate import Gate
from torchlmdp.features.learned import learned_parts
from torchlmdp.features.observed import Identity
from torchlmdp.matrices.columns import centre_and_spread
from torchlmdp.planning.bonuses import Optimism
from torchlmdp.planning.loops import best_values, lambda_returns
from torchlmdp.planning.reward_scale import RewardScale
from torchlmdp.planning.ridge import Ridge
from torchlmdp.representation.base import Replan, Representation, Tuning
from torchlmdp.representation.relevance import AFFORDABLE
from torchlmdp.training.descent import Descent
from torchlmdp.training.values import Examples, LinearHeads, ValueObjective

_FIRST_STEPS, _FIRST_SHARE = 400, 0.05  # Play is uniform for so many steps, or this share.
# After n steps the network has had this times √n updates, but at most so many for each step.
# The first grows with the cube root of the action's entries.
_UPDATES, _MOST_UPDATES = 160, 4
_FEWEST_UPDATES = 100  # On one set of targets.
_BATCH = 128
_STRAYS = 0.1  # Entries of an exploring action that are drawn uniformly, on average.
# With more inputs than this, as in an image, batches are smaller and updates fewer.
_LARGE, _LARGE_BATCH, _LARGE_SHARE = 1024, 32, 1 / 3
# Shares of an encoder's learning rate and decay, which suit targets that do not move.
_SPEED, _DECAY = 0.24, 0.1
_FORGETTING = 0.2  # The decay of all weights, which keeps a network able to fit new targets.
# After n steps, values add up this times √n steps, within these bounds.
_REACH, _NEAREST, _FURTHEST = 0.7, 20, 200
_SHORTEST_CUT, _CUT_REACHES = 100, 1.5  # In steps, and in multiples of how far values look.
_SMALL_REWARD = 1e-4  # The unit while all rewards are 0. The first real one should outweigh it.
_PENALTY_SHARE = 0.02  # Of the value loss: a penalty's strength, unless the user has set one.
_MOST_CHANGES = 24  # That are predicted. More inputs are blended into so many.
_RIDGE_ROWS = 10_000  # The ridge has doubled at so many, as the trained head has improved too.
_CHUNK_ENTRIES, _SAMPLED_ENTRIES = 2**19, 2**20


def _optimism(scale: RewardScale, beta: float, episodes: int) -> Optimism:
    """β standard errors of the fitted value."""
    return Optimism(scale, deviations=beta)


class _Experience(NamedTuple):
    """All steps of a dataset's first `pieces`: the `observations` of its states, and its rows."""

    pieces: int
    observations: Tensor
    rows: Rows
    next_actions: NextActions
    successors: Tensor


class LearnedFeatures(Representation):
    """The features of an `encoder` with `Learned` parts, for one head that serves all steps.

    Each update trains the network on λ-returns, which are computed for all stored steps and then
    held fixed, so there is no target network. Linear heads predict those, the reward, the end and
    the inputs' change, which is what a linear MDP asks of its features. A plan then solves the
    value head in closed form, shrunk towards the trained one. Few inputs stay beside the features.
    """

    defaults = Tuning(
        beta=1.0,
        ridge=1.0,
        growth=0.05,
        explore=0.5,
        race=0.1,
        optimism=_optimism,
        cautions=[0],
        sweeps=1,
        trace=0.7,
    )
    _stored: ClassVar[Sequence[str]] = ("_trained_on", "_value_loss")

    def __init__(
        self,
        spec: EnvSpec,
        settings: Mapping[str, Any],
        encoder: Encoder,
        generator: torch.Generator,
    ) -> None:
        super().__init__(spec, settings)
        self._parts = [part for part in learned_parts(encoder) if not part.fixed]
        self._inputs, self._generator = Identity(self._parts[0].space).to(encoder.device), generator
        few = self._inputs.width <= AFFORDABLE and self._parts[0].inputs != "image"
        self.encoder = BesideInputs(encoder, self._inputs if few else None).to(encoder.device)
        self.featurizer = Crossed(self.encoder, spec.num_actions)
        entries = 1 if spec.terms is None else len(spec.terms.sizes)
        outcomes = 2 + min(self._inputs.width, _MOST_CHANGES)
        self.heads = LinearHeads(self.encoder.width, spec.num_actions, entries, outcomes)
        widest = max((part._like for part in learned_parts(encoder)), key=Tensor.element_size)
        self.heads.to(widest.dtype).to(encoder.device)
        self.descent = Descent(self._parts, 0, self.heads.parameters(), _SPEED, _DECAY, _FORGETTING)
        self._trained_on, self._value_loss = 0, 0.0
        self._experience: _Experience | None = None
        self._regressor: Ridge | None = None

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return self._trained_on > 0

    @property
    def tuning(self) -> Tuning:
        """Values look further ahead as the data grows. Early on, errors would only pile up."""
        ahead = min(max(_REACH * self._trained_on**0.5, _NEAREST), _FURTHEST)
        scaled = {"discount": 1 - 1 / ahead, "epsilons": [_STRAYS / self.heads.entries]}
        tuning = replace(self.defaults, **{**scaled, **self.settings})
        return replace(tuning, cut=max(_SHORTEST_CUT, _CUT_REACHES / (1 - tuning.discount)))

    def update(self, dataset: Dataset, replan: Replan, spent: float) -> None:
        count = dataset.transitions
        if not self.ready and count < _FIRST_STEPS and spent < _FIRST_SHARE:
            return
        sample = dataset.sample(_SAMPLED_ENTRIES).to(self.device)
        self.encoder.calibrate(sample)
        experience, large = self._read(dataset), self._inputs.width > _LARGE
        examples = self._examples(experience, sample, _favouring_recent(dataset))
        experience = self._with_novelty(experience, dataset)
        batch = _LARGE_BATCH if large else _BATCH
        updates = self._updates_for(count) - self._updates_for(self._trained_on)
        updates *= _LARGE_SHARE if large else 1
        # New targets take a pass over the data, so they last for at least as much training.
        turns = math.ceil(updates / max(_FEWEST_UPDATES, count / batch))
        each, self._trained_on = math.ceil(updates / max(turns, 1)), count
        # Large steps follow the new targets, and small ones then leave the batches' noise behind.
        self.descent.anneal(turns * each)
        for turn in range(turns):
            returns = self._returns(experience)
            if not turn:
                self._standardise(sample)
            objective = ValueObjective(
                self.encoder, self.heads, examples, returns, batch, self._generator
            )
            self._train(objective, each)
        self._settle()
        self._regressor = None
        regressor = self.regressor(dataset, None)
        self.starts.forget(regressor.values(regressor.prior) + self.heads.units[0])  # type: ignore[arg-type]

    def _with_novelty(self, experience: _Experience, dataset: Dataset) -> _Experience:
        """While no policy is seen to earn more than another, each step is paid its bonus too.

        The values then lead to what is new from afar. In the head, a bonus looks one step ahead.
        """
        rows = experience.rows
        low, high = map(float, rows.rewards.aminmax())
        if low < high or (low and (rows.after < 0).any()) or not self.ready:
            return experience
        self._regressor = None
        regressor = self.regressor(dataset, None)
        novelty = regressor.taken(regressor.leverages).sqrt()
        novelty *= self.tuning.beta * (abs(low) or _SMALL_REWARD) / novelty.max()
        return experience._replace(rows=rows._replace(rewards=rows.rewards + novelty))

    def _updates_for(self, steps: int) -> float:
        return min(_UPDATES * self.heads.entries ** (1 / 3) * steps**0.5, _MOST_UPDATES * steps)

    def _train(self, objective: ValueObjective, updates: int) -> None:
        for part, penalty in self.descent.penalties.items():
            if part.strength is None:
                penalty.strength = _PENALTY_SHARE * self._value_loss
            part.strengths[0] = penalty.strength
        self.descent.run(objective, updates)
        self.scalars = objective.losses()
        self._value_loss = self.scalars["representation/value_loss"]
        for penalty in self.descent.penalties.values():
            self.scalars["representation/penalty_strength"] = penalty.strength
        if norms := [
            each.group_norms() for each in self.encoder.modules() if isinstance(each, Gate)
        ]:
            self.scalars["representation/open_groups"] = int(torch.cat(norms).count_nonzero())
            self.histograms = {"representation/group_norms": torch.cat(norms).cpu()}

    def _settle(self) -> None:
        """Make the trained features ready for a plan."""

    def _read(self, dataset: Dataset) -> _Experience:
        known, pieces = self._experience, len(dataset.pieces)
        if known is not None and known.pieces == pieces:
            return known
        new = StepData(dataset, self.featurizer, None, range(known.pieces if known else 0, pieces))
        seen, rows = new.read("states", lambda chunk, _: chunk), new.rows
        if known is not None:
            seen, rows = torch.cat([known.observations, seen]), Rows.joined(known.rows, rows)
        legal = StepData(dataset, self.featurizer, None).legal()
        next_actions = NextActions(legal, terms=self.spec.terms)
        successors = dataset.successors().to(self.device)
        self._experience = _Experience(pieces, seen, rows, next_actions, successors)
        return self._experience

    def _returns(self, experience: _Experience) -> Tensor:
        """[n]: the λ-returns of the trained head."""
        _, seen, rows, next_actions, successors = experience
        discount, weights = self.tuning.discount, self.heads.weights()
        values = (self._features(seen) @ weights.T).double() + self.heads.units[0]
        low, high = map(float, torch.nn.functional.pad(rows.rewards, (0, 1)).aminmax())
        best = best_values(values, next_actions).clamp(low / (1 - discount), high / (1 - discount))
        best = torch.nn.functional.pad(best, (0, 1))[rows.after]
        targets = rows.rewards + discount * best
        return lambda_returns(targets, best, successors, discount * self.tuning.trace)

    def _standardise(self, sample: Tensor) -> None:
        """The scales follow the data at every update, so the features never jump."""
        self.encoder.standardise(sample)
        for part in self._parts:
            part.standardise(sample, 0)
            part.strengths.nan_to_num_(0.0)

    @torch.no_grad()
    def _examples(self, experience: _Experience, sample: Tensor, cumulative: Tensor) -> Examples:
        rows, actions, spread = experience.rows, self.spec.num_actions, self._inputs(sample).std(0)
        # In an image, a pixel that hardly varies holds only noise.
        spread = spread.mean() if self._inputs.width > _LARGE else spread
        blends = self._blends().to(spread) / torch.where(spread > 0, spread, 1)
        seen = torch.cat([self._inputs(x) @ blends.T for x in _chunks(experience.observations)])
        pairs, ended = rows.pairs.view(len(rows.after), -1), (rows.after < 0)[:, None]
        starts, terms = pairs[:, 0] // actions, pairs % actions
        changes = (seen[rows.after] - seen[starts]) * ~ended
        outcomes = torch.cat([rows.rewards[:, None], ended, changes], 1)
        centre, spread = centre_and_spread(outcomes)
        outcomes = ((outcomes - centre) / spread).clamp(-5, 5).to(changes)
        return Examples(experience.observations, starts, terms, outcomes, cumulative)

    def _blends(self) -> Tensor:
        """[T, d]: the combinations of the inputs whose changes are predicted."""
        if (width := self._inputs.width) <= _MOST_CHANGES:
            return torch.eye(width)
        return torch.randn(_MOST_CHANGES, width, generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def _features(self, observations: Tensor) -> Tensor:
        return finite(torch.cat([self.encoder(chunk, 0) for chunk in _chunks(observations)]))

    def regressor(self, dataset: Dataset, step: int | None) -> Ridge:
        if self._regressor is None:
            _, seen, rows, next_actions, successors = self._read(dataset)
            actions, ridge = self.spec.num_actions, self.tuning.ridge
            ridge *= 1 + dataset.transitions / _RIDGE_ROWS
            regressor = Ridge(actions, actions, ridge, None, terms=self.spec.terms)
            regressor.add(self._features(seen)[:, None], next_actions.legal, rows)
            regressor.prior, regressor.successors = self.heads.weights().double(), successors
            self._regressor = regressor
        return self._regressor

    def state(self) -> dict[str, Any]:
        modules = {"encoder": self.encoder, "heads": self.heads, "adam": self.descent.optimizer}
        trained = {name: module.state_dict() for name, module in modules.items()}  # type: ignore[attr-defined]
        return super().state() | {"trained": copy.deepcopy(trained)}

    def restore(self, state: Mapping[str, Any], dataset: Dataset) -> None:
        self._experience = self._regressor = None
        if "trained" not in state:  # An earlier format, whose heads read other features.
            return
        super().restore(state, dataset)
        self.encoder.load_state_dict(state["trained"]["encoder"])
        self.heads.load_state_dict(state["trained"]["heads"])
        self.descent.optimizer.load_state_dict(copy.deepcopy(state["trained"]["adam"]))


def _favouring_recent(dataset: Dataset) -> Tensor:
    """[n]: cumulative probabilities, each in proportion to the data so far when it arrived.

    A λ-return is biased towards the policy that played it, and old policies are the worst.
    """
    sizes = torch.tensor([len(piece) for piece in dataset.pieces])
    totals = sizes.cumsum(0).repeat_interleave(sizes).cumsum(0).double()
    return totals / totals[-1]


def _chunks(observations: Tensor) -> Sequence[Tensor]:
    """Parts whose activations stay in the cache."""
    return observations.split(min(1024, max(1, _CHUNK_ENTRIES // observations[0].numel())))
