"""POEM's second phase: fitted Q-iteration for a reward, on the transitions of its exploration."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset, Rewards, Transitions
from torchlmdp.data.steps import StepData
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.errors import require
from torchlmdp.features.base import Featurizer
from torchlmdp.features.grown import grown_parts
from torchlmdp.features.learned import learned_parts
from torchlmdp.heads.iteration import Bonus, Estimate, plan_backward
from torchlmdp.planning.growth import grow_by_step
from torchlmdp.planning.reach import beats_uniform
from torchlmdp.policies.base import Policy
from torchlmdp.policies.greedy import linear_policy
from torchlmdp.representation.state_table import find_table
from torchlmdp.selection.stepwise import parts_of, select
from torchlmdp.training.encoders import train_encoders

Reward = Callable[[Tensor, Tensor, int], Tensor]  # Of observations, actions and the step.


class Plan(NamedTuple):
    """A `policy`, which reads the `columns` of `featurizer` that are listed for each step."""

    policy: Policy
    featurizer: Featurizer
    columns: list[Tensor]
    beats_uniform: bool


def plan_for_reward(
    spec: EnvSpec,
    featurizer: Featurizer,
    dataset: Dataset,
    reward: Reward | None,
    columns: dict[int, Tensor],
    pooled_columns: list[int],
) -> Plan:
    """Plan for `reward`, or with None for the stored rewards. `featurizer` is left as it is.

    Selection starts from what exploration selected: `pooled_columns` if the steps were pooled, and
    otherwise each step's `columns`.
    """
    featurizer, actions = copy.deepcopy(featurizer).eval(), spec.num_actions
    rewards = _stored_rewards if reward is None else checked_rewards(spec, reward)
    replaced = None if reward is None else rewards
    if pooled_columns and (
        pooled := find_table(spec, featurizer, dataset, pooled_columns, rewards)
    ):
        policy, promising = pooled.plan(replaced)
        return Plan(policy, featurizer, [torch.tensor(pooled.columns)] * dataset.depth, promising)
    for part in grown_parts(featurizer):
        grow_by_step(part, spec, dataset, rewards)
    encoders = learned_parts(featurizer)
    if encoders and reward is not None:  # Codes merge states that only this reward tells apart.
        generator = torch.Generator().manual_seed(0)
        train_encoders(featurizer, dataset, actions, generator, rewards=rewards)
    if sum(encoder.width for encoder in encoders if not encoder.fixed) == featurizer.width:
        # Codes were trained to matter, so none is left out.
        every = torch.arange(featurizer.width, device=featurizer.device)
        columns = dict.fromkeys(range(dataset.depth), every)
    elif any(encoder.shared or reward is not None for encoder in encoders):
        columns = {}  # They have changed their meaning since they were selected.
    return _fitted_q_plan(spec, featurizer, dataset, columns, replaced)


def _fitted_q_plan(
    spec: EnvSpec,
    featurizer: Featurizer,
    dataset: Dataset,
    known: dict[int, Tensor],
    rewards: Rewards | None,
) -> Plan:
    """Fitted Q-iteration on each step's `known` columns, and any others that matter."""
    steps = [StepData(dataset, featurizer, step) for step in range(dataset.depth)]
    columns = [known.get(data.step, data.rows.pairs[:0]) for data in steps]
    for data in steps if rewards is not None else ():
        paid = dataset.gather(data.step, rewards).to(featurizer.device)  # type: ignore[arg-type]
        data.rows = data.rows._replace(rewards=paid)

    def backup(data: StepData, targets: Tensor, step: int) -> Estimate:
        if len(columns[step]) < featurizer.width and targets.min() < targets.max():
            narrow, candidates = data.narrowed(columns[step])
            parts, kept = parts_of(targets, data.rows.rewards), candidates.places(columns[step])
            found = select(narrow.compact_features(), parts, data.blocks, kept)
            columns[step] = candidates.columns[found.columns]
        return Bonus()(data.regressor(data.states(columns[step]).double()), targets, step)

    plan: Any = list(plan_backward(steps, backup))[::-1]
    weights = [each.fit.regressor.coefficients(each.fit) for each in plan]
    policy = linear_policy(spec, featurizer, columns, weights)
    return Plan(policy, featurizer, columns, beats_uniform(plan))


def _stored_rewards(transitions: Transitions) -> Tensor:
    return transitions.rewards


def checked_rewards(spec: EnvSpec, reward: Reward) -> Rewards:
    def rewards(transitions: Transitions) -> Tensor:
        step, actions = int(transitions.steps[0]), spec.own_actions(transitions.actions)
        values = torch.as_tensor(reward(transitions.observations, actions, step)).double()
        require(
            values.shape == (len(transitions),) and values.isfinite().all(),
            f"reward must return one finite number for each observation, and did not at "
            f"step {step}.",
        )
        return values

    return rewards
