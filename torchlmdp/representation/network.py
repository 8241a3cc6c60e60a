"""The network that is put on selected inputs, whose first layer decides about the doubtful ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.learned import MLP
from torchlmdp.features.penalties import GroupMCP
from torchlmdp.features.selected import real_space
from torchlmdp.representation.learned import LearnedFeatures
from torchlmdp.representation.relevance import DENSE
from torchlmdp.training.values import ValueObjective

_PROXIMAL_EVERY = 10  # Updates.
# Adam moves a weight by about the learning rate times its gradient's signal-to-noise ratio. The
# penalty pulls as a ratio of this size would, or of what chance gives a fit to few rows.
_LEAST_PULL, _CHANCE_PULL = 0.25, 25
_OPEN = 0.1  # As a share of the usual norm of an input's weights.


class InputNetwork(LearnedFeatures):
    """Learned features of `count` real-valued inputs, of which some may be `doubtful`.

    A group penalty holds a doubtful input's weights in the first layer at zero, until its gradient
    is steadier than chance would make it. While it is closed, nothing reads or predicts it. It can
    open at any time.
    """

    def __init__(
        self,
        spec: EnvSpec,
        settings: Mapping[str, Any],
        count: int,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        self._network = MLP(real_space(count), seed=generator.initial_seed()).to(device)
        self._network.suit_values()
        super().__init__(spec, settings, self._network, generator)
        self._first: Tensor = self._network.nets[0].layers[0].weight.data  # type: ignore[index, union-attr, assignment]
        self._doubtful = torch.zeros(count, dtype=torch.bool, device=device)

    def doubt(self, doubtful: Sequence[bool]) -> None:
        """Say which inputs no test vouches for.

        None is doubted if tests vouch for none, or for so many that the others likely matter too.
        """
        sparse = 0 < doubtful.count(False) < DENSE * len(doubtful)
        former, self._doubtful = self._doubtful, torch.tensor(doubtful, device=self.device) & sparse
        self._first[:, self._doubtful & ~former] = 0  # The penalty has no hold on large weights.

    @property
    def open(self) -> Tensor:
        """[count]: which inputs are read."""
        return ~self._doubtful | (self._first.norm(dim=0) > _OPEN * self._usual_norm())

    def _usual_norm(self) -> float:
        return float(self._first.norm(dim=0).max()) / 2

    def _train(self, objective: ValueObjective, updates: int) -> None:
        if self._doubtful.any():
            ratio = max(_LEAST_PULL, _CHANCE_PULL / self._trained_on**0.5)
            penalty = GroupMCP(ratio * len(self._first) ** 0.5, knee=self._usual_norm())
            for _ in range(updates // _PROXIMAL_EVERY):
                self.descent.run(objective, _PROXIMAL_EVERY)
                step = _PROXIMAL_EVERY * self.descent.optimizer.param_groups[0]["lr"]
                weights = self._first[:, self._doubtful]
                penalty.prox_(weights, step, over="inputs")
                self._first[:, self._doubtful] = weights
            updates %= _PROXIMAL_EVERY
        super()._train(objective, updates)
        self.scalars["representation/open_groups"] = int(self.open.sum())
        self.histograms = {"representation/group_norms": self._first.norm(dim=0).cpu()}

    def _standardise(self, sample: Tensor) -> None:
        super()._standardise(sample)
        self._mute_copies()

    def _settle(self) -> None:
        """A closed input may have gained small weights, which only training must see."""
        self._network.spread[:, ~self.open] = torch.inf
        self._mute_copies()

    def _mute_copies(self) -> None:
        if self.encoder.inputs is not None:
            self.encoder.spread[~self.open] = torch.inf

    def _blends(self) -> Tensor:
        return super()._blends() * self.open.cpu()

    @torch.no_grad()
    def inherit(self, former: "InputNetwork", places: Sequence[int | None]) -> None:
        """Go on from a network of other inputs. `places` gives each input's place there, if any."""
        shared = [(new, old) for new, old in enumerate(places) if old is not None]
        if not (shared and former.ready):
            return
        new, old = (torch.tensor([pair[side] for pair in shared]).long() for side in (0, 1))
        ours, theirs = self._network, former._network
        self._first.zero_()
        ours.strengths.copy_(theirs.strengths)
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            if other.data_ptr() != former._first.data_ptr():
                mine.copy_(other)
        moves = [
            (self._first, former._first),
            (self._doubtful, former._doubtful),
            (ours.centre, theirs.centre),
            (ours.spread, theirs.spread),
        ]
        values, known, learned = self.heads.values, former.heads.values, ours.width
        if self.encoder.inputs is not None and former.encoder.inputs is not None:
            moves += [
                (self.encoder.centre, former.encoder.centre),
                (self.encoder.spread, former.encoder.spread),
            ]
            moves += [(values[:, learned:], known[:, learned:])]
        for target, source in moves:
            target[..., new] = source[..., old]
        values[:, :learned], values[:, -1] = known[:, :learned], known[:, -1]
        self.heads.units, self._trained_on = former.heads.units, former._trained_on
