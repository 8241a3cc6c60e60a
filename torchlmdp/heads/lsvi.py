"""Action values by least-squares value iteration on a buffer of transitions."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchlmdp.errors import InputError, number, require, whole
from torchlmdp.heads.base import Head
from torchlmdp.heads.buffer import as_tensor, buffer_regressors
from torchlmdp.heads.elliptical import as_input_dtype
from torchlmdp.heads.iteration import Bonus, Estimate, FixedBonus, plan_backward, plan_discounted
from torchlmdp.heads.regression import Linear, Table
from torchlmdp.heads.values import FittedQ

_LEAK = 1e-3


class LSVIHead(Head, kind="lsvi_head"):
    """Q(x, a) = ⟨φ(x), w_a⟩, where `fit` iterates w ← argmin Σ(⟨φ, w⟩ − r − γ·max Q(x′, ·))².

    Next values are held within the range of the last targets, so the iteration cannot diverge.
    Features are [B, dim], or with `per_action` [B, A, dim] under one w. Whole numbers [B] below
    `dim` are states, and make it a table. Columns are brought to a common range, which `ridge` is
    measured against: by default 0.01, and next to nothing for a table or one-hot features. With a
    `horizon`, each step has weights of its own, and `discount` may be 1. Otherwise a `trace` λ
    above 0 makes the targets λ-returns. `fits` holds each step's values.
    """

    bounds: Tensor

    def __init__(
        self,
        dim: int,
        num_actions: int,
        discount: float = 0.99,
        *,
        horizon: int | None = None,
        ridge: float | None = None,
        trace: float = 0.0,
        per_action: bool = False,
        fits: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__()
        self.dim, self.num_actions = whole("dim", dim), whole("num_actions", num_actions)
        self.horizon = None if horizon is None else whole("horizon", horizon)
        self.discount, self.trace = number("discount", discount, 0, 1), number("trace", trace, 0, 1)
        self.ridge = None if ridge is None else number("ridge", ridge, above=True)
        self.per_action = bool(per_action)
        require(horizon or discount < 1, "discount must be below 1, unless there is a horizon.")
        require(not (horizon and trace), "trace is for a head that has no horizon.")
        self.fits: Any = nn.ModuleList(fits)
        self.register_buffer("bounds", torch.tensor([-torch.inf, torch.inf], dtype=torch.float64))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Make room for as many steps as the state has, apart from what snapshots share."""
        fits = f"{prefix}fits."
        steps = {key.removeprefix(fits).split(".")[0] for key in state if key.startswith(fits)}
        if prefix + "bounds" in state:
            self.bounds = self.bounds.clone()
            if len(steps) == len(self.fits):
                self.fits = copy.deepcopy(self.fits)
            else:
                self.fits = nn.ModuleList(FittedQ() for _ in steps).to(self.bounds.device)
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, features: Tensor, step: int = 0) -> Tensor:
        """[B, A]: the action values, with any bonus that they were fitted with. 0 before a fit."""
        features = as_tensor(features)
        values = self._read(features, step, "forward", 0.0)
        # What a fit extrapolates beyond the possible returns keeps its order, but not its size.
        return as_input_dtype(values.clamp(*self.bounds).lerp(values, _LEAK), features)

    def bonus(self, features: Tensor, step: int = 0) -> Tensor:
        """[B, A]: √(φᵀΛ⁻¹φ) on the last buffer. For a table it is about 1/√n after n visits."""
        features = as_tensor(features)
        return as_input_dtype(self._read(features, step, "leverages", 1.0).sqrt(), features)

    @torch.no_grad()
    def fit(
        self,
        features: Tensor | Sequence[Linear],
        actions: Any = None,
        rewards: Any = None,
        next_features: Any = None,
        terminated: Any = None,
        *,
        next_mask: Any = None,
        steps: Any = None,
        bonus: float | Bonus = 0.0,
        sweeps: int | None = None,
        terminal_value: float = 0.0,
    ) -> list[Estimate]:
        """Fit to a whole buffer of n transitions, going on from the present values.

        `terminated` [n] is true where nothing follows; a time limit is no termination. `next_mask`
        [n, A] marks the legal next actions. A head with a horizon needs the `steps` [n]. A λ-return
        goes on where a row's next features are the features of the row below it.

        `bonus` times min(1, √(φᵀΛ⁻¹φ)) joins the values in every backup: above 0 to explore, and
        below for pessimism. It takes so many `sweeps`, or else stops when the values have settled.
        `terminal_value` follows a termination. The learners, which keep a buffer's regressions
        ready, pass those alone. Returns each step's estimate.
        """
        regressors: Any = features
        if actions is not None or not isinstance(features, list):
            columns = features, actions, rewards, next_features, terminated, next_mask, steps
            regressors = buffer_regressors(self, *columns)
        if not isinstance(bonus, Bonus):
            bonus = FixedBonus(number("bonus", bonus, -torch.inf))
        if self.horizon is not None:
            require(
                sweeps is None and not terminal_value,
                "sweeps and terminal_value are for a head that has no horizon.",
            )
            plan = list(plan_backward(regressors, bonus, None, self.discount))[::-1]
        else:
            (regressor,), sweeps = regressors, None if sweeps is None else whole("sweeps", sweeps)
            warm = self.fits and self._tabular == isinstance(regressor, Table)
            start = regressor.evaluate(self.fits[0]) if warm else None
            options = self.discount, sweeps, start, self.trace, terminal_value
            plan = [plan_discounted(regressor, bonus, *options)]
            possible = bonus.possible(regressor.rows.rewards, self.discount, terminal_value)
            self.bounds = self.bounds.new_tensor(possible)
        self.fits = nn.ModuleList(estimate.frozen() for estimate in plan)
        return plan

    def snapshot(self) -> "LSVIHead":
        """A head with these values, which later fits of this one leave as they are."""
        head = LSVIHead(**self._arguments())
        head.bounds = self.bounds
        return head

    @property
    def _tabular(self) -> bool:
        first = next(iter(self.fits), None)
        return isinstance(first, FittedQ) and not first.weights.numel()

    def _read(self, features: Tensor, step: int, method: str, default: float) -> Tensor:
        step = 0 if self.horizon is None else whole("step", step, 0)
        fit, width = self.fits[step] if step < len(self.fits) else None, self.dim
        if isinstance(fit, FittedQ) and not fit.table.numel():  # It may read selected columns.
            width = fit.weights.shape[1] - 1
        row = (self.num_actions, width) if self.per_action else (width,)
        has_rows = features.shape[-len(row) :] == row
        states = not (features.is_floating_point() or (has_rows and features.ndim > 1))
        if self._tabular or (states and not self.fits):
            require(states, "This head is a table, and reads states.")
            leading, inputs = features.shape, features.flatten().long()
        elif has_rows:
            leading = features.shape[: -len(row)]
            inputs = features.reshape(
                leading.numel(), self.num_actions if self.per_action else 1, width
            )
            inputs = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        else:
            raise InputError(f"features must end in {list(row)}, not {list(features.shape)}.")
        if fit is None:  # A gradient of 0 still reaches the features.
            values = default + 0 * inputs.reshape(len(inputs), inputs.shape[1:].numel())[:, :1].to(
                self.bounds
            )
            return values.repeat(1, self.num_actions).view(*leading, self.num_actions)
        require(hasattr(fit, method), "These values were stored without their bonus.")
        return getattr(fit, method)(inputs).reshape(*leading, self.num_actions)
