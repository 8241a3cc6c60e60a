"""A replay buffer's tensors, checked and laid out as the regressions of value iteration."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchlmdp.errors import InputError, require
from torchlmdp.heads.linear import Ridge
from torchlmdp.heads.regression import Linear, NextActions, Table
from torchlmdp.matrices.rows import Rows
from torchlmdp.matrices.scaling import Standardizer

_RIDGE, _TABLE_RIDGE = 0.01, 1e-6


def as_tensor(values: Any) -> Tensor:
    return torch.as_tensor(values.copy() if isinstance(values, np.ndarray) else values)


def checked_column(name: str, given: Any, shape: tuple[int, ...], below: int | None) -> Tensor:
    """One of a buffer's tensors, in `shape`. With `below`, it must hold indices under that."""
    require(given is not None, f"fit needs {name}.")
    values = as_tensor(given).detach()
    if values.shape not in (shape, (*shape, 1)):
        raise InputError(f"{name} must have the shape {list(shape)}, not {list(values.shape)}.")
    values = values.reshape(shape)
    if below is None:
        return values
    valid = (values >= 0) & (values.long() < below) & (values == values.long())
    require(valid.all(), f"{name} must be whole numbers from 0 to {below - 1}.")
    return values.long()


def buffer_regressors(
    head: Any,
    features: Any,
    actions: Any,
    rewards: Any,
    next_features: Any,
    terminated: Any,
    next_mask: Any,
    steps: Any,
) -> list[Linear]:
    """The regression of each step, or the one of all, for the arguments of `LSVIHead.fit`."""
    features = as_tensor(features).detach().to(head.bounds.device)
    require(features.ndim and len(features), "features is empty. Give at least one transition.")
    tabular = features.ndim == 1 and not features.is_floating_point()
    row = () if tabular else (head.num_actions,) * head.per_action + (head.dim,)

    def column(name: str, given: Any, *shape: int, below: int | None = None) -> Tensor:
        return checked_column(name, given, (len(features), *shape), below).to(features.device)

    going = column("terminated", terminated, below=2) == 0
    before = column("features", features, *row, below=head.dim if tabular else None)
    after = column("next_features", next_features, *row)
    if tabular:  # What follows a termination is never read.
        after = column("next_features", after * going, below=head.dim)
    actions = column("actions", actions, below=head.num_actions)
    rewards = column("rewards", rewards).double()
    read = {"features": before, "next_features": after[going], "rewards": rewards}
    for name, values in read.items():
        require(values.isfinite().all(), f"{name} must be finite, and some are not.")
    # A table cannot extrapolate, so it has nothing to gain by shrinking.
    one_hot = tabular or bool(((before == 0) | (before == 1)).all() and before.sum(-1).max() <= 1)
    ridge, masks = head.ridge or (_TABLE_RIDGE if one_hot else _RIDGE), None
    if next_mask is not None:
        masks = column("next_mask", next_mask, head.num_actions, below=2).bool()
        require(masks[going].any(1).all(), "next_mask allows no action in a row that goes on.")

    def regressor(rows: Tensor, arrived: Tensor, arrivals: Tensor, places: Tensor) -> Linear:
        """Its states are those of `rows`, and then the next ones of the rows `arrived`.

        `arrivals` [n] says which state each row leads to, and `places` [k] whose mask each has.
        """
        states, count = torch.cat([before[rows], after[arrived]]), head.num_actions
        legal = None if masks is None else masks[places] | (places < 0)[:, None]
        starts = torch.arange(len(rows), device=rows.device)
        data = Rows.single(starts * count + actions[rows], arrivals[rows], rewards[rows])
        if tabular:
            keys, numbers = states.unique(return_inverse=True)
            data = data._replace(pairs=numbers[starts] * count + actions[rows])
            return Table(data, (len(keys), count), ridge, NextActions(legal, numbers), keys)
        states = states.to(torch.promote_types(states.dtype, torch.float32))
        states = states.reshape(len(states), -1, head.dim)
        return Ridge(states, data, count, ridge, NextActions(legal), Standardizer.by_range)

    index = torch.arange(len(features), device=features.device)
    if head.horizon is None:
        require(steps is None, "steps is for a head that has a horizon.")
        # A next state that is the state of the row below is held once, and its episode goes on.
        same = (after[:-1] == before[1:]).reshape(len(index) - 1, before[0].numel()).all(1)
        successors = (index + 1).where(pad(same, (0, 1)) & going, -1)
        apart = index[going & (successors < 0)]
        arrivals = successors.index_put((apart,), len(index) + index[: len(apart)])
        places = torch.cat([index.where(successors >= 0, -1).roll(1), apart])
        pooled = regressor(index, apart, arrivals, places)
        pooled.successors = successors
        return [pooled]

    steps = column("steps", steps, below=head.horizon)
    sizes = steps.bincount().tolist()
    require(all(sizes), f"steps has no transition at step {(*sizes, 0).index(0)}, but has later.")
    by_step, arrivals = steps.argsort(stable=True).split(sizes), torch.full_like(index, -1)
    arrived = [index[:0], *(rows[going[rows]] for rows in by_step[:-1])]
    for rows, earlier in zip(by_step, arrived, strict=True):
        arrivals[earlier] = len(rows) + index[: len(earlier)]
    return [
        regressor(rows, earlier, arrivals, pad(earlier, (len(rows), 0), value=-1))
        for rows, earlier in zip(by_step, arrived, strict=True)
    ]
