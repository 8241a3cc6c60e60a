"""Selecting the inputs that matter from logged transitions, and saying why."""

from dataclasses import dataclass, field

from torchlmdp.data.episodes import stored_episodes
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import require
from torchlmdp.features.base import Crossed, Encoder
from torchlmdp.features.observed import Identity
from torchlmdp.features.selected import Selected, real_space
from torchlmdp.logs.actions import numbered
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.logged import LoggedData, layout_of
from torchlmdp.representation.relevance import named_reasons, selection_warnings
from torchlmdp.selection.sequential import STEP, relevant_inputs


@dataclass(frozen=True)
class InputSelection:
    """The kept `columns` in increasing order, the `reasons` by name, and any `warnings`."""

    columns: list[int]
    reasons: dict[str, str]
    warnings: list[str]
    _inputs: Encoder = field(repr=False)

    @property
    def space(self) -> ObservationSpec:
        """The space of the kept inputs, to build an encoder of them from."""
        self._require_some()
        return real_space(len(self.columns))

    def encoder(self, then: Encoder | None = None) -> Encoder:
        """An encoder of whole observations: the kept inputs, or the features `then` gives them."""
        self._require_some()
        return Selected(self._inputs, self.columns, then)

    def _require_some(self) -> None:
        require(self.columns, "No input was kept. Log more episodes, with more varied actions.")


def select_inputs(data: LoggedData, encoder: Encoder | None = None) -> InputSelection:
    """Find the inputs that actions move, or that bear on the reward, the end or such inputs.

    The candidates are the columns of `encoder`, or the observation's entries. Any policy may have
    played the episodes, as long as its actions vary.
    """
    if encoder is None:
        encoder = Identity(layout_of(data, None))
    require(
        isinstance(encoder, Encoder),
        f"encoder must be a torchlmdp.features.Encoder, not a {type(encoder).__name__}.",
    )
    log = EpisodeLog(data, numbered(data, layout_of(data, encoder)))
    episodes = stored_episodes(log.dataset.chunks, Crossed(encoder, 1))
    found = relevant_inputs(episodes)
    warnings = selection_warnings(found)
    if STEP in found.kept:
        # An encoder of observations is told no step, but an input may count them.
        steps = episodes.steps - episodes.steps.float().mean()
        alike = (steps @ episodes.inputs).abs() / (steps.std() * len(steps))
        if alike.max() > 0.9:
            found.kept.setdefault(int(alike.argmax()), found.kept[STEP])
        else:
            warnings.append("The step bears on the task, and no input shows it.")
        del found.kept[STEP]
    return InputSelection(sorted(found.kept), named_reasons(found.kept, encoder), warnings, encoder)
