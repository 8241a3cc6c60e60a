"""Training a network so that action values are linear in its features."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import finite
from torchlmdp.features.beside import BesideInputs
from torchlmdp.features.gate import Gate
from torchlmdp.features.learned import Learned, learned_parts
from torchlmdp.features.twins import TwinPerceptrons
from torchlmdp.heads.iteration import Bonus, lambda_returns
from torchlmdp.heads.regression import Buffer, NextActions
from torchlmdp.matrices.rows import Rows
from torchlmdp.memory import CHUNK_ENTRIES, chunked
from torchlmdp.policies.base import greedy_probabilities
from torchlmdp.training.descent import Descent
from torchlmdp.training.layers import OutcomeLayer, ValueLayer, picked

# After n steps the network has had 42·n^0.6 updates, times the cube root of the action's entries,
# and at most 4n. Early data is scarce and worth reusing, and a long run stays affordable.
_UPDATES, _POWER, _MOST_UPDATES = 42, 0.6, 4
_FEWEST_UPDATES = 100  # On one set of targets.
TRACE = 0.7  # The usual λ. A longer trace would add up too many of the dither's estimates.
_BATCH = 128
_FAR = 0.25  # Of an entry's range: beyond nearly all dither.
_LARGE = 1024  # With more inputs, as in an image, batches and updates are a third as many.
# Shares of an encoder's learning rate and decay, which suit targets that do not move.
_SPEED, _DECAY = 0.24, 0.1
_FORGETTING = 0.2  # The decay of all weights, which keeps a network able to fit new targets.


def needs_twins(spec: EnvSpec) -> bool:
    """Whether an action has so many entries that their maxima add up to a large overestimate.

    The lower of two networks' values offsets that, as in TD3 (Fujimoto et al., 2018). With few
    entries there is little to offset, and the pessimism only keeps a policy from trying more.
    """
    return spec.terms is not None and len(spec.terms.sizes) > 3


@dataclass
class Replay(Buffer):
    """Transitions between m states, whose `inputs` are [m, ...]. `weights` [n] draw the batches."""

    rows: Rows
    inputs: Tensor
    weights: Tensor
    next_actions: NextActions
    successors: Tensor


class ValueTrainer(nn.Module):
    """Trains `network` and a linear `layer` on λ-returns, and on what each action brings about.

    The returns are computed for all stored steps and then held fixed for a while, so there is no
    target network. `steps` is the number of transitions that it has been trained on. Where actions
    are real-valued, `intended` [n, J] is the greedy action when each transition arrived.
    """

    steps: Tensor

    def __init__(self, network: BesideInputs, spec: EnvSpec, generator: torch.Generator) -> None:
        super().__init__()
        self.network, self._actions, self._generator = network, spec.num_actions, generator
        self._terms = spec.terms
        self._parts: list[Any] = [part for part in learned_parts(network) if not part.fixed]
        encoder = network.encoder
        twins = isinstance(encoder, Learned) and TwinPerceptrons in map(type, encoder.modules())
        self.layer = ValueLayer(network.width, spec, encoder.width // 2 if twins else 0)
        self._outcomes = OutcomeLayer(network.width, spec.num_actions)
        widest = max((part._like for part in learned_parts(network)), key=Tensor.element_size)
        layers = nn.ModuleList([self.layer, self._outcomes]).to(widest.dtype).to(network.device)
        self.descent = Descent(self._parts, 0, layers.parameters(), _SPEED, _DECAY, _FORGETTING)
        self.register_buffer("steps", torch.tensor(0))
        self.intended = torch.zeros(0, self.layer.entries)

    def fit(self, replay: Replay, discount: float, terminal: float, trace: float) -> float:
        """Take the updates that the new transitions are due. Returns the last error in the values.

        That is a share of the returns' variance. `terminal` is the value after a termination, and
        `trace` is λ.
        """
        count, share = len(replay.weights), 1 / 3 if replay.inputs[0].numel() > _LARGE else 1
        batch = int(share * _BATCH)
        updates = share * (self._updates_by(count) - self._updates_by(int(self.steps)))
        # New targets take a pass over the data, so they last for at least as much training.
        passes = max(1, math.ceil(updates / max(_FEWEST_UPDATES, count / batch)))
        each, outcomes = max(1, math.ceil(updates / passes)), self._outcomes_of(replay)
        # Large steps follow the new targets, and small ones then leave the batches' noise behind.
        self.descent.anneal(passes * each)
        actions = replay.rows.positions(self._actions)
        if self._terms is not None:
            actions = self._terms.shares(actions).to(outcomes)
        dither = self._dither(replay, actions) if trace <= TRACE else None
        self.steps.fill_(count)
        entries = batch * (replay.inputs[0].numel() + actions[0].numel() + len(self.layer.shared))
        for done in range(passes):
            returns = self._returns(replay, dither, discount, terminal, trace)
            if not done:  # The scales follow the data at every update, so the features never jump.
                self._standardise(replay.inputs[:: 1 + replay.inputs.numel() // CHUNK_ENTRIES])
            draws = torch.multinomial(replay.weights, each * batch, True, generator=self._generator)
            returns = self.layer.standardised(returns, replay.rows.counts)
            for batches in chunked(draws.view(each, -1).to(returns.device), entries):
                error = self._train(replay, actions, returns, outcomes, batches)
        return error

    @torch.no_grad()
    def features(self, inputs: Tensor) -> Tensor:
        chunks = chunked(inputs, max(_LARGE, 2 * inputs[0].numel()))
        return finite(torch.cat([self.network(chunk, 0) for chunk in chunks]))

    @torch.no_grad()
    def _dither(self, replay: Replay, shares: Tensor) -> Tensor | None:
        """[n, A]: the `shares` of real-valued actions, less those of the greedy ones of their time.

        Today's greedy actions would not do. Their overestimates would join every return. Nor would
        an action that is far off in several entries, as in uniform play: Q only guesses at its
        greedy one, and a trace that adds up such guesses feeds them back until the values diverge.
        """
        if not (self._terms and self._terms.smooth and self.steps):
            return None
        if len(starts := replay.rows.starts(self._actions)[len(self.intended) :]):
            greedy = self._terms.best(self.layer(self.features(replay.inputs[starts])))
            self.intended = torch.cat([self.intended.to(greedy), greedy])
        played = replay.rows.positions(self._actions).to(self.intended)
        far = (played - self.intended).abs() >= _FAR * self._terms.spans.to(played)
        intended = played.where(far & (far.sum(1, keepdim=True) > 1), self.intended)
        return shares - self._terms.shares(intended).to(shares)

    @torch.no_grad()
    def _returns(
        self, replay: Replay, dither: Tensor | None, discount: float, terminal: float, trace: float
    ) -> Tensor:
        """[n]: G_t = r_t + γV_{t+1} + γλ(G_{t+1} − V_{t+1} − D_{t+1}).

        V is the value of the action that the twins prefer together, by the lower of theirs. D is
        what a step's `dither` changed in Q. Left in, as in Peng's Q(λ), it is noise that drowns the
        small advantages near the best action. Its mean stays in, or each step would add the
        maximum's overestimate. G stays within the returns that are possible.
        """
        features, layer, rows = self.features(replay.inputs), self.layer, replay.rows
        scores = layer(features)
        shares = greedy_probabilities(scores, replay.next_actions.legal, self._terms)
        bounds = Bonus().possible(rows.rewards, discount, terminal)
        values = layer.lower(features, shares / layer.entries).clamp(*bounds)
        baselines = values[rows.after]
        if dither is not None:
            advantages = (scores - scores[:, :1])[rows.starts(self._actions)]
            changes = (advantages * dither).sum(1)
            baselines += (changes - changes.mean())[replay.successors]
        targets = replay.targets(discount * values, discount * terminal)
        return lambda_returns(targets, baselines, replay.successors, discount * trace).clamp(
            *bounds
        )

    @torch.no_grad()
    def inherit(self, former: "ValueTrainer", places: list[int | None]) -> None:
        """Go on from an `MLP` of other inputs. `places` gives each input's place there, if any."""
        new = [place for place, was in enumerate(places) if was is not None]
        old = [was for was in places if was is not None]
        if not (new and former.steps):
            return
        (ours,), (theirs,) = self._parts, former._parts
        networks = (getattr(part.nets[0], "module", part.nets[0]) for part in (ours, theirs))
        (first, former_first), *later = zip(*(x.parameters() for x in networks), strict=True)
        for weights, known in later:
            weights.copy_(known)
        # An input that was not read starts with no effect: by its gate, or else by its weights.
        gates, former_gates = _gates(ours), _gates(theirs)[old]
        first.mul_(gates == 0)
        scales = former_gates.where(former_gates != 0, 1 - gates[new])
        first[..., new] = former_first[..., old] * scales
        gates[new] = gates[new].maximum((former_gates != 0).to(gates))
        ours.centre[:, new], ours.spread[:, new] = theirs.centre[:, old], theirs.spread[:, old]

        beside, learned = self.network, ours.width
        count = len(beside.centre)
        beside.centre, beside.spread = ours.centre[0, :count] + 0, ours.spread[0, :count] + 0
        for weights, known in zip(self.layer.parameters(), former.layer.parameters(), strict=True):
            for columns in slice(learned), -1:
                weights[:, columns] = known[:, columns]
            for place, was in zip(new, old, strict=True):
                if place < count and was < len(former.network.centre):
                    weights[:, learned + place] = known[:, learned + was]
        self.layer.units, self.steps = former.layer.units, former.steps
        self.intended = former.intended

    def _updates_by(self, steps: int) -> float:
        return min(_UPDATES * self.layer.entries ** (1 / 3) * steps**_POWER, _MOST_UPDATES * steps)

    def _standardise(self, sample: Tensor) -> None:
        self.network.standardise(sample)
        for part in self._parts:
            part.standardise(sample, 0)
            part.strengths.nan_to_num_(0.0)  # This marks it as trained.

    def _outcomes_of(self, replay: Replay) -> Tensor:
        """[n, ·]: each transition's reward, and the change in any inputs beside the features."""
        rows, beside = replay.rows, self.network.inputs
        changes = 0 * rows.rewards[:, None]
        if beside is not None:
            seen = beside(replay.inputs)
            changes = seen[rows.after] - seen[rows.starts(self._actions)]
        return self._outcomes.targets(rows.rewards, changes * (rows.after >= 0)[:, None])

    def _train(
        self, replay: Replay, actions: Tensor, returns: Tensor, outcomes: Tensor, batches: Tensor
    ) -> float:
        """Take a step on the transitions in each row of `batches`."""
        chosen = batches.flatten()
        encoder: Any = self.network.encoder
        rows: Rows = replay.rows.take(chosen)
        actions, seen = actions[chosen], replay.inputs[rows.starts(self._actions)]
        beside = self.network.beside(seen, returns[chosen, None])
        if isinstance(encoder, Learned):  # Its inputs need not be standardised in every step.
            encoder, seen = encoder.nets[0], encoder.prepared(seen, 0)

        def batched(*columns: Tensor) -> Any:
            return zip(*(column.unflatten(0, batches.shape) for column in columns), strict=True)

        counts = rows.counts.to(returns)[:, None]
        by_value = batched(
            actions, picked(self.layer.codes, actions), returns[chosen, None], counts
        )
        by_outcome = batched(self._outcomes.tags_of(actions), outcomes[chosen])
        inputs, error = batched(seen, beside), torch.zeros(())

        def loss() -> Tensor:
            nonlocal error
            read, others = next(inputs)
            features = torch.cat([encoder(read), others], 1)
            error = self.layer.loss(features, *next(by_value))
            return error + self._outcomes.loss(features, *next(by_outcome))

        self.descent.run(loss, len(batches))
        return float(error.detach())


def _gates(part: Learned) -> Tensor:
    """The multiplier of each of a network's inputs."""
    network: Any = part.nets[0]
    return network.inputs.weight if isinstance(network, Gate) else torch.ones_like(part.centre[0])  # type: ignore[union-attr]
