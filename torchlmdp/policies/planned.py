"""Acting on the plans of a `CoverHead`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchlmdp.envs.spec import EnvSpec
from torchlmdp.heads.anchors import Plan
from torchlmdp.heads.base import Head
from torchlmdp.policies.base import Policy, best_actions
from torchlmdp.policies.greedy import ValuePolicy

_WANDER = 20  # Random decisions that follow an arrival.
_LONGEST_REPEAT = 8  # Of a random decision. Repeats have a heavy tail, as in εz-greedy.
_EPSILON = 0.05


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
        values = self.plan(rows[:, 0])
        lowest = values.amin(1, True)
        return torch.where(
            self.among, values[..., None], (lowest - 1 - lowest.abs())[..., None]
        ).amax(1)


class PlannedPolicy(ValuePolicy, kind="planned_policy"):
    """Greedy on a `Plan` at every step. `value` and `in_reach` are that plan's."""

    _on_levels = True

    def __init__(self, spec: EnvSpec, featurizer: Any, head: MoveValues) -> None:
        super().__init__(spec, featurizer, head)  # type: ignore[arg-type]
        self.stationary, self.value, self.in_reach = True, head.plan.value, head.plan.in_reach

    @staticmethod
    def of(spec: EnvSpec, featurizer: Any, plan: Plan) -> "PlannedPolicy":
        moves = listed_moves(spec).to(plan.table.device)
        among = (moves.view(len(moves), -1, 1) == torch.arange(spec.num_actions).to(moves)).any(1)
        return PlannedPolicy(spec, featurizer, MoveValues(plan, among))

    @property
    def heads(self) -> Any:
        return [self.head]

    def _leverages(self, batch: Tensor, step: int) -> Tensor:
        return torch.full((len(batch), self.spec.num_actions), torch.inf)  # It holds no regression.


class Wanderer(Policy):
    """Episodes take turns among a cover's `members`, and hold each action for `hold` steps.

    A member acts at random for a while on arrival, and then heads back. Without members, every
    action is random.
    """

    def __init__(self, spec: EnvSpec, members: Sequence[PlannedPolicy], hold: int) -> None:
        super().__init__(spec)
        self._members, self._hold, self._moves = members, hold, listed_moves(spec)

    def start(self, episodes: int, generator: torch.Generator | None = None) -> Tensor:
        """[B, 5]: the member, the step, the move, and the random decisions and repeats left."""
        return torch.nn.functional.pad(torch.arange(episodes)[:, None], (0, 4))

    def forward(
        self,
        observations: Tensor,
        step: int,
        generator: torch.Generator,
        state: Tensor | None,
        legal: Tensor | None = None,
    ) -> Tensor:
        assert state is not None
        member, clock, move, free, repeats = state.unbind(1)
        count, due = len(state), int(clock[0]) % self._hold == 0
        clock += 1
        barred = None if legal is None else ~legal.gather(1, move[:, None])[:, 0]
        if not due and (barred is None or not barred.any()):
            return self._moves[move]
        values = torch.zeros(count, len(self._moves))
        for index, policy in enumerate(self._members):
            if len(rows := ((member % len(self._members) == index) & (free <= 0)).nonzero()[:, 0]):
                features = policy._inputs(observations[rows], 0)[:, 0]
                values[rows] = policy.head.plan(features).cpu()
                if policy.head.plan.goals is not None:
                    free[rows] = _WANDER * policy.head.plan.arrived(features).cpu()
        coins, tails = torch.rand(2, count, generator=generator)
        random = (free > 0) | (coins < _EPSILON) | (not self._members)
        again = random & (repeats > 0) & (True if barred is None else ~barred)
        move.copy_(move.where(again, best_actions(values * ~random[:, None], generator, legal)))
        drawn = (1 / tails).clamp(max=_LONGEST_REPEAT).long()
        repeats.copy_(repeats.where(again, drawn * random) - 1)
        free -= 1
        return self._moves[move]
