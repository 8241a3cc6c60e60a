"""The few inputs that matter, in front of the model that suits them."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.episodes import stored_episodes
from torchlmdp.data.time_limit import short_limit
from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed, Featurizer
from torchlmdp.features.gate import Gate
from torchlmdp.features.observed import PerAction
from torchlmdp.heads.lsvi import LSVIHead
from torchlmdp.heads.regression import Linear
from torchlmdp.policies.greedy import ValuePolicy
from torchlmdp.representation.base import Replan, Report, Representation, Traits, Update
from torchlmdp.representation.learned import LearnedFeatures
from torchlmdp.representation.model_choice import best_model
from torchlmdp.representation.models import DESCRIPTIONS, Model
from torchlmdp.representation.relevance import (
    AFFORDABLE,
    named_reasons,
    rows_belong_to_actions,
    selection_warnings,
    tested_inputs,
    with_few_actions,
)
from torchlmdp.selection.sequential import STEP, Reason, Relevance

_FIRST_EPISODES = 20  # Of uniform play, which shows best what actions move.
# It selects again when the data multiplies by this: sooner after a change, and later when
# every input has passed and the model can express anything.
_GROWTH = 1.5


class SelectedInputs(Representation):
    """Selects among the columns of `inputs`, and chooses a model of them, again as the data grows.

    Where episodes are short, the model plans for the steps that are left. `by_row` reads each
    action's row of the same observations, and replaces `inputs` if it predicts better.
    """

    _stored: ClassVar[tuple[str, ...]] = ("_selected_at", "_changed_at")

    def __init__(
        self,
        spec: EnvSpec,
        settings: Mapping[str, float],
        inputs: Featurizer,
        generator: torch.Generator,
        by_row: PerAction | None = None,
    ) -> None:
        self.spec, self.featurizer, self._settings = spec, inputs, settings
        self._generator, self._by_row = generator, by_row
        self._found, self._selected_at, self._changed_at = Relevance({}, False), 0, 0
        self._use(Model())

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return bool(self.choice.kept) and self.model.ready

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return self.model.traits

    def waits(self, dataset: Dataset) -> bool:
        """Tests need some episodes and a few steps for each input, unless all can be kept."""
        width, steps = self.featurizer.width, dataset.transitions
        if self.spec.horizon == 1:
            return width > AFFORDABLE and dataset.episodes < _FIRST_EPISODES
        long_enough = steps >= (2**9 if width <= AFFORDABLE else 2**13)
        return steps < 4 * width or not (dataset.episodes >= _FIRST_EPISODES or long_enough)

    def update(self, dataset: Dataset, replan: Replan) -> Update:
        model, unsettled = self.model, self._changed_at == self._selected_at
        whole = len(self._found.kept) == self.featurizer.width and self.choice.kind != "linear"
        patience = 0.5 if unsettled else 1 + whole
        due = max(_GROWTH**patience * self._selected_at, self._selected_at + _FIRST_EPISODES)
        outlasted = dataset.depth > (self.choice.limit or dataset.depth)
        if dataset.transitions >= due or outlasted or not self._selected_at:
            self._select(dataset)
        if not self.choice.kept:
            return Update()
        update = self.model.update(dataset, replan)
        update.changed |= self.model is not model
        update.scalars["selection/kept_inputs"] = len(self._in_use())
        return update

    def regressors(self, dataset: Dataset, share: bool) -> list[Linear]:
        return self.model.regressors(dataset, share)

    def head(self) -> LSVIHead:
        return self.model.head()

    def policy(self, head: LSVIHead, frozen: bool) -> ValuePolicy:
        return self.model.policy(head, frozen)

    def planning_bytes(self, transitions: float) -> float:
        return self.model.planning_bytes(transitions) if self.choice.kept else 0.0

    def report(self, dataset: Dataset) -> Report:
        inputs, used, (kind, *_, limit) = self.featurizer, self._in_use(), self.choice
        kept = f"It kept {len(used):,} of {inputs.width:,} inputs"
        choices = [
            f"{kept}. {DESCRIPTIONS[kind]}" if used else f"{kept}, so its policy reads none."
        ]
        if used and (limit or 0) > 1:
            choices += [f"Episodes last at most {limit} steps, so it plans for those left."]
        warnings = selection_warnings(self._found._replace(kept=used))
        if kind != "table" and self._changed_at > dataset.transitions / 2:
            warnings += [
                "The kept inputs last changed in the second half of the run, so the policy had "
                "little time to use them. Raise the budget."
            ]
        names = {0: [*map(inputs.name, sorted(used))]}
        return Report(names, named_reasons(used, inputs), choices, warnings)

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "found": [[column, *reason] for column, reason in self._found.kept.items()],
            "incomplete": self._found.incomplete,
            "by_action": not isinstance(self.featurizer, Crossed),
            "inputs": self.featurizer.state_dict(),
            "choice": tuple(self.choice),
            "model": self.model.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        if state["by_action"] and self._by_row is not None:
            self.featurizer, self._by_row = self._by_row, None
        self.featurizer.load_state_dict(state["inputs"])
        found = {column: Reason(*why) for column, *why in state["found"]}
        self._found = Relevance(found, state["incomplete"])
        self._use(Model(*state["choice"]))
        self.model.restore(state["model"])

    def _select(self, dataset: Dataset) -> None:
        seen = dataset.sample().to(self.featurizer.device)
        self.featurizer.calibrate(seen)
        if self.featurizer.rescale(seen):  # The model rests on inputs that had lost their digits.
            self._use(Model())
        if self._by_row is not None and rows_belong_to_actions(self._by_row, dataset):
            self.featurizer, self._by_row, self._found = self._by_row, None, Relevance({}, False)
        episodes = stored_episodes(dataset.chunks, self.featurizer)
        known = self._found.kept
        self._found = tested_inputs(with_few_actions(episodes, self.spec), known)
        limit = None if "discount" in self._settings else short_limit(self.spec, dataset)
        # A bandit has no gate to let an input back in. So few inputs all stay for as long as a
        # little more data finds more of them.
        gradual = dataset.transitions <= _GROWTH**2 * self._selected_at
        finding = gradual and not self._found.kept.keys() <= known.keys()
        waits = finding and limit == 1 and self.featurizer.width <= AFFORDABLE
        choice = best_model(episodes, [] if waits else sorted(self._found.kept), limit)
        self._selected_at, former, last = dataset.transitions, self.model, self.choice
        if {*choice.kept} != {*last.kept}:
            self._changed_at = self._selected_at
        if choice != last:
            self._use(choice)
            if isinstance(former, LearnedFeatures) and isinstance(self.model, LearnedFeatures):
                old, new = (each.kept + [STEP] * bool(each.limit) for each in (last, choice))
                places = [old.index(column) if column in old else None for column in new]
                self.model.trainer.inherit(former.trainer, places)

    def _use(self, choice: Model) -> None:
        self.choice = choice
        self.model = choice.built(self.spec, self._settings, self.featurizer, self._generator)

    def _in_use(self) -> dict[int, Reason]:
        """Why each input is read. Those behind a closed gate are not."""
        kind, kept, model = self.choice.kind, self.choice.kept, self.model
        if kind == "network" and self.choice.others:
            (gate,) = (
                part for part in model.featurizer.encoder.then.modules() if isinstance(part, Gate)
            )
            places = gate.surviving_entries().tolist()
            kept = [kept[place] for place in places if place < len(kept)]
        whole = kind == "table" and len(kept) == self.featurizer.width
        usual = Reason("whole" if whole else "untested")
        return {column: usual if whole else self._found.kept.get(column, usual) for column in kept}
