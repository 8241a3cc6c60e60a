"""The few inputs that matter, with the representation that suits them on top."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from torchlmdp.data.dataset import Dataset, Frames, Transitions
from torchlmdp.data.episodes import stored_episodes
from torchlmdp.data.time_limit import short_limit
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed, Featurizer
from torchlmdp.features.observed import Identity, PerAction
from torchlmdp.features.selected import Selected, real_space
from torchlmdp.planning.regressors import Linear
from torchlmdp.planning.starts import WarmStarts
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.representation.bandit import BanditFeatures
from torchlmdp.representation.base import HasPolicy, Replan, Representation, Tuning, frozen_copy
from torchlmdp.representation.given import POOLED_TUNING, GivenFeatures
from torchlmdp.representation.network import InputNetwork
from torchlmdp.representation.relevance import (
    AFFORDABLE,
    UNTESTED,
    choose_inputs,
    doubts,
    named_reasons,
    rows_belong_to_actions,
    suits_table,
)
from torchlmdp.representation.tabular import Tabular
from torchlmdp.selection.curvature import looks_linear
from torchlmdp.selection.sequential import STEP, Episodes, Reason, Relevance

# The first selection waits for so many episodes and so many steps for each input, or for this
# share of the budget. Until then play is uniform, which shows best what actions move.
_FIRST_EPISODES, _FIRST_STEPS, _FIRST_SHARE = 20, 4, 0.04
# Inputs are selected again when the data multiplies by this: sooner after a change, and later
# while all are kept.
_SELECT_GROWTH = 1.5
_STRAY = 0.5  # Half of the actions lead on, and half show what actions move.

_BASES = {
    "table": "They take few values, so it has a table of those seen.",
    "rows": "Each action has its own row of them, so values are linear in that.",
    "bandit": "There is one step, so rewards are linear in them and, if they are few, in waves.",
    "linear": "Rewards and moves look linear in them, so values are too.",
    "network": "They take many values, so a network learns features of them.",
}


class SelectedInputs(Representation):
    """Selects among the columns of `inputs`, and does so again as the data grows.

    The `inner` representation reads a copy of the dataset with the kept inputs alone, so its cost
    does not depend on the others. It is the simplest of `_BASES` that the data allows. Where
    episodes are short, it also sees the step.
    `by_row` reads each action's row of the same observations, and replaces `inputs` if the data
    shows that it predicts better.
    """

    def __init__(
        self,
        spec: EnvSpec,
        settings: Mapping[str, Any],
        inputs: Featurizer,
        generator: torch.Generator,
        by_row: PerAction | None = None,
    ) -> None:
        super().__init__(spec, settings)
        self._inputs, self._generator, self._by_row = inputs, generator, by_row
        self._found, self._selected_at, self._changed_at = Relevance({}, False), 0, 0
        self._straying = False
        self._use([], "table", None)

    def _use(self, columns: list[int], basis: str, limit: int | None) -> None:
        """Put a new `basis` on these `columns`. `limit` is a short horizon, if any."""
        spec, settings, device = self.spec, self.settings, self._inputs.device
        if limit is not None:
            spec = replace(spec, horizon=limit, open_ended=False)
        self._kept, self._basis, self._limit, self._narrow = columns, basis, limit, Dataset()
        self._clock = basis == "network" and limit is not None
        generator, count = self._generator, len(columns)
        self.inner: Representation
        if basis == "table":
            self.inner = Tabular(spec, settings, None, device, stepwise=limit is not None)
        elif basis == "rows":
            rows, stepwise = PerAction(real_space(spec.num_actions, count)).to(device), bool(limit)
            tuning = Tuning() if stepwise else POOLED_TUNING
            self.inner = GivenFeatures(spec, settings, rows, generator, tuning, stepwise)
        elif basis == "bandit":
            self.inner = BanditFeatures(spec, settings, count, generator, device)
        elif basis == "linear":
            inputs = Crossed(Identity(real_space(count)), spec.num_actions).to(device)
            self.inner = GivenFeatures(spec, settings, inputs, generator, POOLED_TUNING, False)
        else:
            self.inner = InputNetwork(spec, settings, count + self._clock, generator, device)

    def _simplest_basis(self, columns: list[int], episodes: Episodes, limit: int | None) -> str:
        """The first that the data allows. A network, once it is needed, stays."""
        if not columns or suits_table(columns, episodes, well_known=limit == 1):
            return "table"
        if self._by_action:
            return "rows"
        if limit == 1:
            return "bandit"
        linear = self._basis != "network" and looks_linear(episodes, columns)
        return "linear" if linear else "network"

    @property
    def _read(self) -> list[int]:
        """What `inner` reads, in order."""
        return self._kept + [STEP] * self._clock

    def _doubt_untested(self) -> None:
        if isinstance(self.inner, InputNetwork):
            doubtful = [self._found.kept[column] == UNTESTED for column in self._kept]
            self.inner.doubt(doubtful + [all(doubtful)] * self._clock)

    def _in_use(self) -> dict[int, Reason]:
        """The kept inputs, but those that a network's penalty holds closed."""
        if not isinstance(self.inner, InputNetwork):
            return self._found.kept
        flags = zip(self._kept, self.inner.open.tolist(), strict=False)
        return {column: self._found.kept[column] for column, is_open in flags if is_open}

    @property
    def _by_action(self) -> bool:
        return not isinstance(self._inputs, Crossed)

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return bool(self._kept) and self.inner.ready

    @property
    def horizon(self) -> int | None:  # type: ignore[override]
        return self.inner.horizon

    @property
    def tabular(self) -> bool:  # type: ignore[override]
        return self.inner.tabular

    @property
    def tuning(self) -> Tuning:
        """In a table, new places look like known ones until their inputs are kept.

        No bonus draws a plan there, so every other early batch strays from it at random.
        """
        tuning = self.inner.tuning
        return replace(tuning, epsilons=(0.0, _STRAY)) if self._straying else tuning

    def update(self, dataset: Dataset, replan: Replan, spent: float) -> None:
        if self._selection_due(dataset, spent):
            self._select(dataset)
        if not self._kept:
            return
        early = spent < self.tuning.explore if spent else self._changed_lately(dataset)
        early |= len(dataset.column("rewards").unique()) == 1
        self._straying = self.tabular and early and not self._keeps_all
        self.inner.update(self._narrowed(dataset), replan, spent)
        self.scalars = self.inner.scalars | {"selection/kept_inputs": len(self._in_use())}
        self.histograms = self.inner.histograms

    @property
    def _keeps_all(self) -> bool:
        return len(self._kept) == self._inputs.width

    def _changed_lately(self, dataset: Dataset) -> bool:
        return self._changed_at > dataset.transitions / 2

    def _selection_due(self, dataset: Dataset, spent: float) -> bool:
        if self._selected_at:
            unsettled = self._changed_at == self._selected_at
            return (
                dataset.transitions
                >= _SELECT_GROWTH ** (0.5 if unsettled else 1 + self._keeps_all) * self._selected_at
            )
        width = self._inputs.width
        if self.spec.horizon == 1:  # No action needs to show what it moves.
            return (
                width <= AFFORDABLE or dataset.episodes >= _FIRST_EPISODES or spent >= _FIRST_SHARE
            )
        long_enough = dataset.transitions >= (2**9 if width <= AFFORDABLE else 2**13)
        enough = dataset.episodes >= _FIRST_EPISODES or long_enough
        return (enough and dataset.transitions >= _FIRST_STEPS * width) or spent >= _FIRST_SHARE

    def _select(self, dataset: Dataset) -> None:
        if not self._selected_at:
            self._inputs.calibrate(dataset.sample().to(self._inputs.device))
        if self._by_row is not None and self._rows_predict(self._by_row, dataset):
            self._inputs, self._by_row = self._by_row, None
            self._found, self._kept = Relevance({}, False), []
        episodes = stored_episodes(dataset.pieces, self._inputs)
        self._found = choose_inputs(episodes, self._found.kept)
        self._selected_at, columns = dataset.transitions, sorted(self._found.kept)
        limit = None if "discount" in self.settings else short_limit(self.spec, dataset)
        basis = self._simplest_basis(columns, episodes, limit)
        if columns != self._kept:
            self._changed_at = self._selected_at
        if (columns, basis, limit) != (self._kept, self._basis, self._limit):
            former, places = self.inner, {column: place for place, column in enumerate(self._read)}
            self._use(columns, basis, limit)
            if isinstance(former, InputNetwork) and isinstance(self.inner, InputNetwork):
                self.inner.inherit(former, [*map(places.get, self._read)])
        self._doubt_untested()

    def _rows_predict(self, by_row: PerAction, dataset: Dataset) -> bool:
        by_row.calibrate(dataset.sample().to(by_row.device))
        rows = dataset.gather(None, lambda part: by_row(part.observations.to(by_row.device)).cpu())
        return rows_belong_to_actions(rows, dataset.column("actions"), dataset.column("rewards"))

    def _narrowed(self, dataset: Dataset) -> Dataset:
        """The copy of `dataset` that `inner` reads."""
        self._narrow.add(map(self._narrowed_piece, dataset.pieces[len(self._narrow.pieces) :]))
        return self._narrow

    @torch.no_grad()
    def _narrowed_piece(self, piece: Transitions) -> Transitions:
        frames, device = piece.frames, self._inputs.device
        columns = torch.tensor(self._kept, dtype=torch.long, device=device)
        values = torch.cat(
            [self._inputs.rows(x.to(device), 0, columns).cpu() for x in frames.chunks()]
        )
        values = values if self._by_action else values[:, 0]
        if self._clock:  # With the step in view, nothing lies beyond the horizon.
            steps = torch.zeros(len(values)).index_put_((piece.after,), piece.steps + 1.0)
            steps = steps.index_put_((piece.before,), piece.steps.float())
            values = torch.cat([values, steps[:, None].to(values)], 1)
            last = piece.steps == self.inner.spec.horizon - 1
            piece = replace(piece, terminated=piece.terminated | last)
        return replace(piece, frames=Frames.of([values], frames.legal))

    def regressor(self, dataset: Dataset, step: int | None) -> Linear:
        return self.inner.regressor(self._narrowed(dataset), step)

    def shared(self, dataset: Dataset) -> Linear | None:
        return self.inner.shared(self._narrowed(dataset))

    def freshness(self, first_piece: int) -> float:
        return self.inner.freshness(first_piece)

    def log_determinant(self) -> float | None:
        return self.inner.log_determinant()

    @property
    def starts(self) -> WarmStarts:
        return self.inner.starts

    def planning_bytes(self, transitions: float) -> float:
        return 0.0 if self.tabular else self.inner.planning_bytes(transitions)

    def policy(self, heads: Sequence[nn.Module], stationary: bool, frozen: bool) -> ValuePolicy:
        """Greedy on heads of the inner representation, given whole observations."""
        spec = replace(self.spec, horizon=self.inner.spec.horizon)
        inputs: Any = frozen_copy(self._inputs) if frozen else self._inputs
        if not heads:
            return ValuePolicy(self.spec, inputs, [])
        if self._by_action:
            return ValuePolicy(
                spec, inputs, heads, [torch.tensor(self._kept)] * len(heads), stationary
            )
        then = self.inner.policy(heads, stationary, frozen).featurizer
        featurizer: Any = Selected(
            inputs.encoder, self._kept, getattr(then, "encoder", then), self._clock
        )
        if not self.tabular:
            featurizer = Crossed(featurizer, spec.num_actions)
        if self._clock:
            heads, stationary = list(heads) * spec.horizon, False
        return ValuePolicy(spec, featurizer.to(inputs.device), heads, stationary=stationary)

    def selected(self, learner: HasPolicy) -> dict[int, list[str]]:
        return {0: [*map(self._inputs.name, sorted(self._in_use()))]}

    def kept_inputs(self) -> dict[str, str]:
        return named_reasons(self._in_use(), self._inputs)

    def choices(self) -> list[str]:
        kept = f"It kept {len(self._in_use()):,} of {self._inputs.width:,} inputs"
        if not self._kept:
            return [f"{kept}, so its policy reads none."]
        said = [f"{kept}. {_BASES[self._basis]}"]
        if (self._limit or 0) > 1 and self._basis != "linear":
            said += [f"Episodes last at most {self._limit} steps, so it plans for those left."]
        return said

    def warnings(self, dataset: Dataset) -> list[str]:
        late = not self.tabular and self._changed_lately(dataset)
        unsettled = (
            "The kept inputs last changed in the second half of the run, so the policy had little "
            "time to use them. Raise the budget."
        )
        return doubts(self._found) + [unsettled] * late

    def state(self) -> dict[str, Any]:
        return {
            "kept": [[column, *reason] for column, reason in self._found.kept.items()],
            "incomplete": self._found.incomplete,
            "counters": [self._selected_at, self._changed_at, self._straying],
            "by_action": self._by_action,
            "inputs": self._inputs.state_dict(),
            "basis": [self._basis, self._limit],
            "inner": self.inner.state(),
        }

    def restore(self, state: Mapping[str, Any], dataset: Dataset) -> None:
        if not state:  # An earlier format, whose selection follows again from its data.
            return self._select(dataset) if dataset.pieces else None
        if state["by_action"] and self._by_row is not None:
            self._inputs, self._by_row = self._by_row, None
        self._inputs.load_state_dict(state["inputs"])
        kept = {column: Reason(*why) for column, *why in state["kept"]}
        self._found = Relevance(kept, state["incomplete"])
        self._selected_at, self._changed_at, self._straying = state["counters"]
        self._use(sorted(kept), *state["basis"])
        self._doubt_untested()
        self.inner.restore(state["inner"], self._narrowed(dataset) if kept else Dataset())
