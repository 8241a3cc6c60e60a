"""Acting on the plans of a `CoverHead`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlmdp.envs.spec import EnvSpec
from torchlmdp.heads.anchors import Plan
from torchlmdp.heads.base import Head
from torchlmdp.policies.base import Mixture, Policy, best_listed
from torchlmdp.policies.greedy import ValuePolicy

_PATIENCE = 4  # Decisions without progress, after which a plan counts as stuck.
_WANDER = 8  # The mean number of random decisions that follow a cover's arrival.
_LONGEST_REPEAT = 8  # Of such a decision. Repeats have a heavy tail, as in εz-greedy.
# An episode's phase counts its decisions without progress, or is one of these.
_STUCK, _WANDERING = _PATIENCE, _PATIENCE + 1
_LEVELS = 2**20  # Of the values that progress is measured by.


def listed_moves(spec: EnvSpec) -> Tensor:
    """[A] or [A, J]: every action. An entry of a Box takes its lowest, middle or highest level."""
    if spec.terms is None:
        return torch.arange(spec.num_actions)
    sizes = zip(spec.terms.firsts, spec.terms.sizes, strict=True)
    levels = [first + torch.tensor([0, size // 2, size - 1]).unique() for first, size in sizes]
    return torch.cartesian_prod(*levels).view(-1, len(levels))


class MoveValues(Head, kind="move_values"):
    """A `plan` as a policy's head. Each action, or term, has the value of its best move."""

    among: Tensor

    def __init__(self, plan: Plan, among: Tensor) -> None:
        super().__init__()
        self.plan = plan
        self.register_buffer("among", among)  # [moves, actions]

    def forward(self, rows: Tensor) -> Tensor:
        values = self.plan.advice(rows[:, 0])[0] + self.plan.floor
        lowest = values.amin(1, True)
        return torch.where(
            self.among, values[..., None], (lowest - 1 - lowest.abs())[..., None]
        ).amax(1)


class HeldMoves(Policy):
    """Holds each random move for `hold` steps, or for a few times as long.

    An episode's `state` is one number. Its digits are the best value so far, the phase, the move,
    and the steps for which that is still to be held.
    """

    def __init__(self, spec: EnvSpec, hold: int = 1) -> None:
        super().__init__(spec)
        self.hold, self._moves = hold, listed_moves(spec)

    def start(self, episodes: int, generator: torch.Generator | None = None) -> Tensor:
        return torch.zeros(episodes, dtype=torch.long)

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        assert state is not None
        sizes = _LEVELS, _WANDERING + 1, len(self._moves), self.hold * _LONGEST_REPEAT
        best, phase, move, left = np.unravel_index(state.numpy() * (step > 0), sizes)
        barred = False if legal is None else ~legal.numpy()[np.arange(len(move)), move]
        if len(due := np.flatnonzero((left == 0) | barred)):
            coins, tails = torch.rand(2, len(due), generator=generator).numpy()
            decided = self._decide(observations[due], best[due], phase[due], coins)
            scores, best[due], phase[due] = decided
            move[due] = best_listed(scores, generator, None if legal is None else legal[due])
            repeats = (1 / np.maximum(tails, 1 / _LONGEST_REPEAT)).astype(int)
            left[due] = self.hold * np.where(phase[due] == _WANDERING, repeats, 1)
        state.copy_(torch.from_numpy(np.ravel_multi_index((best, phase, move, left - 1), sizes)))
        return self._moves[move]

    def _decide(self, seen: Tensor, best: Any, phase: Any, coins: Any) -> tuple[Tensor, Any, Any]:
        """The moves' scores [B, moves], and the episodes' new best values and phases."""
        return torch.zeros(len(seen), len(self._moves)), best, _WANDERING


class PlannedPolicy(ValuePolicy, HeldMoves, kind="planned_policy"):
    """Greedy on a `Plan`. `value` and `in_reach` are that plan's.

    With the `state` of `start` it holds each move for `hold` steps, as the emulator did. A learned
    emulator can be wrong about a corner, so where the value has stopped rising short of a goal, it
    makes a few random moves. One that `explores` makes many more when it arrives.
    """

    _on_levels = True

    def __init__(
        self, spec: EnvSpec, featurizer: Any, head: Any, hold: int = 1, explores: bool = False
    ) -> None:
        super().__init__(spec, featurizer, head)
        self.hold, self.explores, self.stationary = hold, explores, True
        self.value, self.in_reach = head.plan.value, head.plan.in_reach

    @staticmethod
    def of(spec: EnvSpec, featurizer: Any, plan: Plan, *options: Any) -> "PlannedPolicy":
        moves = listed_moves(spec).to(plan.table.device)
        among = (moves.view(len(moves), -1, 1) == torch.arange(spec.num_actions).to(moves)).any(1)
        return PlannedPolicy(spec, featurizer, MoveValues(plan, among), *options)

    @property
    def heads(self) -> Any:
        return [self.head]

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        exact = self.head.plan.anchors.model is None and self.hold == 1 and not self.explores
        way: Any = ValuePolicy if state is None or exact else HeldMoves
        batch = self.spec.observation.batch(observations)
        return way.forward(self, batch, step, generator, state, legal)

    def _decide(self, seen: Tensor, best: Any, phase: Any, coins: Any) -> tuple[Tensor, Any, Any]:
        values, arrived = (x.cpu() for x in self.head.plan.advice(self._inputs(seen, 0)[:, 0]))
        # The leading bits of positive floats are in the order of the floats.
        top = values.amax(1).float().clamp(min=0).numpy().view(np.int32) // (2**31 // _LEVELS)
        random = phase >= _STUCK
        planned = np.where(random | (top > best), 0, phase + 1)
        planned[arrived.numpy()] = _WANDERING * self.explores
        goes_on = random & (coins > np.where(phase == _WANDERING, 1 / _WANDER, 0.5))
        phase = np.where(goes_on, phase, planned)
        scores = values * torch.from_numpy(phase < _STUCK)[:, None]
        return scores, np.where(phase > 0, best, top), phase

    def _leverages(self, batch: Tensor, step: int) -> Tensor:
        return torch.full((len(batch), self.spec.num_actions), torch.inf)  # It holds no regression.


class InTurn(Mixture):
    """Episodes take turns among the members."""

    def start(self, episodes: int, generator: torch.Generator | None = None) -> Tensor:
        return torch.arange(episodes) % len(self.members)
