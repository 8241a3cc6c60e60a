"""Features that are learned so that action values are linear in them."""

import copy
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.steps import StepData
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed, Encoder, finite
from torchlmdp.features.beside import BesideInputs
from torchlmdp.features.gate import Gate
from torchlmdp.features.learned import Learned, learned_parts
from torchlmdp.features.observed import Identity
from torchlmdp.features.selected import Selected
from torchlmdp.heads.iteration import Bonus, backed_up
from torchlmdp.heads.linear import Ridge
from torchlmdp.heads.lsvi import LSVIHead
from torchlmdp.heads.regression import Fit, Linear, NextActions, Regressor
from torchlmdp.heads.values import Confidence, FittedQ
from torchlmdp.matrices.rows import Rows
from torchlmdp.memory import CHUNK_ENTRIES, chunked
from torchlmdp.planning.exploration import Exploration
from torchlmdp.planning.reward_scale import terminal_value
from torchlmdp.planning.schedule import Settings
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.representation.base import Replan, Representation, Traits, Update
from torchlmdp.representation.relevance import AFFORDABLE
from torchlmdp.training.descent import Descent
from torchlmdp.training.values import ValueLayer

_FIRST_STEPS = 400  # Of uniform play.
# After n steps the network has had 42·n^0.6 updates, times the cube root of the action's entries,
# and at most 4n. Early data is scarce and worth reusing, and a long run stays affordable.
_UPDATES, _POWER, _MOST_UPDATES = 42, 0.6, 4
_FEWEST_UPDATES = 100  # On one set of targets.
_BATCH = 128
_LARGE = 1024  # With more inputs, as in an image, batches and updates are a third as many.
# Shares of an encoder's learning rate and decay, which suit targets that do not move.
_SPEED, _DECAY = 0.24, 0.1
_FORGETTING = 0.2  # The decay of all weights, which keeps a network able to fit new targets.
_TRACE = 0.7
# The head's ridge rises by 1 with so many transitions times actions: the trained layer improves
# with the former, and with the latter a maximum gains more by the head's errors.
_RIDGE_ROWS = 2000
_SMALL_REWARD = 1e-4  # The unit while all rewards are 0. The first real one should outweigh it.


class Replay(Regressor):
    """A dataset's transitions, and the `inputs` [m, ...] of its states. It fits nothing itself."""

    def __init__(self, inputs: Tensor, rows: Rows, arrivals: NextActions, successors: Tensor):
        self.inputs, self.rows, self.next_actions, self.successors = (
            inputs,
            rows,
            arrivals,
            successors,
        )

    def fit(self, targets: Tensor) -> Fit:
        raise NotImplementedError


class LearnedFeatures(Representation):
    """The features of an `encoder` with `Learned` parts, for one head that serves all steps.

    Each update trains the network and a linear layer on λ-returns, which are computed for all
    stored steps and then held fixed, so there is no target network. The head then starts from that
    layer, and is shrunk towards it. Behind a selection, the network reads the kept inputs alone,
    and with the selection's clock, `spec.horizon` ends each episode.
    """

    _stored: ClassVar[tuple[str, ...]] = ("_trained_on",)

    def __init__(
        self,
        spec: EnvSpec,
        settings: Mapping[str, float],
        encoder: Encoder,
        generator: torch.Generator,
    ) -> None:
        self.spec, self._settings, self._generator = spec, settings, generator
        behind = isinstance(encoder, Selected) and all(
            x.fixed for x in learned_parts(encoder.inputs)
        )
        self._selection: Any = encoder if behind else None
        self._clock = behind and self._selection.clock
        network = self._selection.then if behind else encoder
        self._parts = [part for part in learned_parts(network) if not part.fixed]
        self.network: Any = BesideInputs(network, _ungated_inputs(self._parts[0]))
        if behind:
            kept = self._selection._kept.tolist()
            encoder = Selected(self._selection.inputs, kept, self.network, self._clock)
        self.featurizer = Crossed(encoder if behind else self.network, spec.num_actions)
        self.featurizer.to(network.device)
        widest = max((part._like for part in learned_parts(network)), key=Tensor.element_size)
        self.layer = ValueLayer(self.network.width, spec).to(widest.dtype).to(network.device)
        self._descent = Descent(
            self._parts, 0, self.layer.parameters(), _SPEED, _DECAY, _FORGETTING
        )
        self._trained_on, self._unread = 0, 0
        self._replay: Any = None

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return self._trained_on > 0

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        """After n steps, the effective horizon 1 / (1 − γ) is 0.7·√n, clipped to [20, 200].

        On little data, a long one only adds up errors. An episode that no mishap ends is cut beyond
        that horizon, since a poor policy would fill the data with one, such as lying on its back.
        """
        horizon = min(max(0.7 * self._trained_on**0.5, 20), 200)
        discount = self._settings.get("discount", 1 - 1 / horizon)
        ridge = max(1, self._trained_on) * self.spec.num_actions / _RIDGE_ROWS
        settings = Settings(1.0, ridge, discount, growth=0.05, explore=0.5, race=0.1)
        exploration = Exploration(0.1 / self.layer.entries, max(100, 1.5 / (1 - discount)))
        return Traits(settings, exploration, pessimism=0, sweeps=1, trace=_TRACE).given(
            self._settings
        )

    def waits(self, dataset: Dataset) -> bool:
        return dataset.transitions < _FIRST_STEPS

    def update(self, dataset: Dataset, replan: Replan) -> Update:
        if not self.featurizer.calibrated:
            self.featurizer.calibrate(dataset.sample().to(self.featurizer.device))
        replay, count = self._with_novelty(self._read(dataset), dataset), dataset.transitions
        share = 1 / 3 if replay.inputs[0].numel() > _LARGE else 1
        batch = int(share * _BATCH)
        updates = share * (self._updates_by(count) - self._updates_by(self._trained_on))
        # New targets take a pass over the data, so they last for at least as much training.
        passes = max(1, math.ceil(updates / max(_FEWEST_UPDATES, count / batch)))
        each, self._trained_on = max(1, math.ceil(updates / passes)), count
        # Large steps follow the new targets, and small ones then leave the batches' noise behind.
        self._descent.anneal(passes * each)
        # A λ-return is biased towards the policy that played it, and old policies are the worst.
        # So a transition is drawn in proportion to the data so far when it arrived.
        sizes = torch.tensor([len(chunk) for chunk in dataset.chunks])
        recency = sizes.cumsum(0).repeat_interleave(sizes).double()
        terminal = 0.0 if self._clock else terminal_value(dataset, self.traits.settings.discount)
        for done in range(passes):
            returns = self._returns(replay, terminal)
            if not done:  # The scales follow the data at every update, so the features never jump.
                sample = replay.inputs[:: 1 + replay.inputs.numel() // CHUNK_ENTRIES]
                self.network.standardise(sample)
                for part in self._parts:
                    part.standardise(sample, 0)
                    part.strengths.nan_to_num_(0.0)
            draws = torch.multinomial(recency, each * batch, True, generator=self._generator)
            loss = self._train(replay, returns, draws.view(each, batch).to(returns.device))
        return self._figures(loss)

    def regressors(self, dataset: Dataset, share: bool) -> list[Linear]:
        replay, actions = self._read(dataset), self.spec.num_actions
        features, ridge = self._features(replay.inputs)[:, None], self.traits.settings.ridge
        regressor = Ridge(features, replay.rows, actions, ridge, replay.next_actions)
        regressor.prior, regressor.successors = self.layer.weights(), replay.successors
        return [regressor]

    def head(self) -> LSVIHead:
        head = super().head()
        head.fits.append(FittedQ(Confidence(self.layer.centre), pad(self.layer.weights(), (0, 1))))
        return head

    def policy(self, head: LSVIHead, frozen: bool) -> ValuePolicy:
        policy = super().policy(head, frozen)
        if not self._clock:
            return policy
        return ValuePolicy(self.spec, policy.featurizer, [*head.fits] * self.spec.horizon)

    @torch.no_grad()
    def inherit(self, former: "LearnedFeatures", places: list[int | None]) -> None:
        """Go on from a network of other inputs. `places` gives each input's place there, if any."""
        shared = [(new, old) for new, old in enumerate(places) if old is not None]
        if not (shared and former.ready):
            return
        (new, old), ours, theirs = zip(*shared, strict=True), self._parts[0], former._parts[0]
        layers, known = (getattr(x.nets[0], "module", x.nets[0]).layers for x in (ours, theirs))
        layers[1:].load_state_dict(known[1:].state_dict())
        layers[0].bias.copy_(known[0].bias)
        gates, former_gates = _gates(ours), _gates(theirs)[[*old]]
        # A new input starts with no effect: by its gate if that is closed, or else by its weights.
        layers[0].weight.mul_(gates == 0)
        scales = former_gates.where(former_gates != 0, 1 - gates[[*new]])
        layers[0].weight[:, new] = known[0].weight[:, old] * scales
        gates[[*new]] = gates[[*new]].maximum((former_gates != 0).to(gates))
        ours.centre[:, new], ours.spread[:, new] = theirs.centre[:, old], theirs.spread[:, old]

        beside, weights, learned = self.network, former.layer.weight, ours.width
        self.layer.weight[:, :learned], self.layer.weight[:, -1] = (
            weights[:, :learned],
            weights[:, -1],
        )
        for place, was in shared:
            if place < len(beside.centre) and was < len(former.network.centre):
                self.layer.weight[:, learned + place] = weights[:, learned + was]
                beside.centre[place], beside.spread[place] = (
                    ours.centre[0, place],
                    ours.spread[0, place],
                )
        self.layer.units, self._trained_on = former.layer.units, former._trained_on

    def state(self) -> dict[str, Any]:
        modules = {name: module.state_dict() for name, module in self._modules.items()}
        return super().state() | copy.deepcopy(modules)

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._replay, self._unread = None, 0
        for name, module in self._modules.items():
            module.load_state_dict(copy.deepcopy(state[name]))

    @property
    def _modules(self) -> dict[str, Any]:
        return {"featurizer": self.featurizer, "layer": self.layer, "adam": self._descent.optimizer}

    def _updates_by(self, steps: int) -> float:
        return min(_UPDATES * self.layer.entries ** (1 / 3) * steps**_POWER, _MOST_UPDATES * steps)

    def _read(self, dataset: Dataset) -> Replay:
        """What the network reads of every stored state."""
        chunks, known = range(self._unread, len(dataset.chunks)), self._replay
        if not chunks:
            return known
        data, selection = StepData(dataset, self.featurizer, None, chunks), self._selection
        inputs = data.read("states", lambda x, _: selection.narrowed(x, 0) if selection else x)
        rows = data.rows
        if known is not None:
            inputs, rows = torch.cat([known.inputs, inputs]), Rows.joined(known.rows, rows)
        successors = dataset.successors().to(inputs.device)
        if self._clock:  # With the step in view, nothing lies beyond the horizon.
            steps = dataset.column("steps").to(inputs.device)
            rows = rows._replace(after=rows.after.masked_fill(steps >= self.spec.horizon - 1, -1))
            going = rows.after >= 0
            inputs[rows.after[going], -1] = steps[going].to(inputs) + 1
            inputs[self._starts(rows), -1] = steps.to(inputs)
        arrivals = NextActions(
            StepData(dataset, self.featurizer, None).legal(), terms=self.spec.terms
        )
        self._replay, self._unread = Replay(inputs, rows, arrivals, successors), chunks.stop
        return self._replay

    def _starts(self, rows: Rows) -> Tensor:
        return rows.pairs.view(len(rows.pairs), -1)[:, 0] // self.spec.num_actions

    def _with_novelty(self, replay: Replay, dataset: Dataset) -> Replay:
        """While no policy is seen to earn more than another, each step is paid its bonus too.

        The values then lead to what is new from afar, such as the top of a hill.
        """
        rows = replay.rows
        low, high = map(float, rows.rewards.aminmax())
        if low < high or (low and (rows.after < 0).any()) or not self.ready:
            return replay
        (regressor,), paid = self.regressors(dataset, False), copy.copy(replay)
        novelty = regressor.taken(regressor.leverages).sqrt()
        novelty *= self.traits.settings.beta * (abs(low) or _SMALL_REWARD) / novelty.max()
        paid.rows = rows._replace(rewards=rows.rewards + novelty)
        return paid

    def _returns(self, replay: Replay, terminal: float) -> Tensor:
        """[n]: the λ-returns of the trained layer."""
        discount, values = self.traits.settings.discount, self.layer(self._features(replay.inputs))
        bounds = Bonus().possible(replay.rows.rewards, discount, terminal)
        return backed_up(replay, values, discount, _TRACE, terminal, bounds=bounds)

    def _train(self, replay: Replay, returns: Tensor, batches: Tensor) -> float:
        """Take a step on each row of `batches`. Returns the last loss, over the variance."""
        rows, targets = replay.rows, self.layer.standardised(returns)[batches]
        codes = self.layer.codes_of(rows.pairs[batches] % self.spec.num_actions)
        draws = zip(self._starts(rows)[batches], codes, targets, strict=True)

        def loss() -> Tensor:
            starts, code, wanted = next(draws)
            return self.layer.loss(
                self.network(replay.inputs.index_select(0, starts), 0), code, wanted
            )

        return self._descent.run(loss, len(batches))

    @torch.no_grad()
    def _features(self, inputs: Tensor) -> Tensor:
        entries = max(_LARGE, 2 * inputs[0].numel())  # A state's activations.
        return finite(torch.cat([self.network(chunk, 0) for chunk in chunked(inputs, entries)]))

    def _figures(self, loss: float) -> Update:
        update = Update(True, {"representation/value_loss": loss})
        if norms := [x.group_norms() for x in self.network.modules() if isinstance(x, Gate)]:
            update.scalars["representation/open_groups"] = int(torch.cat(norms).count_nonzero())
            update.histograms["representation/group_norms"] = torch.cat(norms).cpu()
        return update


def _gates(part: Learned) -> Tensor:
    """The multiplier of each of a network's inputs."""
    network = part.nets[0]
    return network.inputs.weight if isinstance(network, Gate) else torch.ones_like(part.centre[0])  # type: ignore[union-attr]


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
