"""The models that can stand behind a selection of inputs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from torchlmdp.envs.spec import EnvSpec
from torchlmdp.features.base import Crossed
from torchlmdp.features.fourier import Fourier
from torchlmdp.features.joined import concat
from torchlmdp.features.learned import MLP
from torchlmdp.features.observed import Identity
from torchlmdp.features.selected import Selected, SelectedRows, real_space
from torchlmdp.matrices.scaling import Standardizer
from torchlmdp.planning.exploration import LinUCB
from torchlmdp.planning.schedule import Settings
from torchlmdp.representation.base import Representation, Traits
from torchlmdp.representation.fixed import FixedFeatures, fixed_traits
from torchlmdp.representation.learned import LearnedFeatures
from torchlmdp.representation.relevance import AFFORDABLE
from torchlmdp.representation.tabular import Tabular
from torchlmdp.training.values import needs_twins

# Nothing lies behind an untried action, so even in a table the linear part judges it.
_BANDIT = Traits(Settings(ridge=0.5, growth=0.1), LinUCB(), horizon=1, exact=True)

DESCRIPTIONS = {
    "table": "Their values recur, so a table corrects what is linear in them.",
    "rows": "Each action has its own row of them, so values are linear in that.",
    "linear": "No other model predicts held-out steps better, so values are linear in them.",
    "fourier": "There is one step, so Fourier features add what is not linear in them.",
    "network": "No simpler model predicts held-out steps as well, so a network learns features.",
}


class Model(NamedTuple):
    """A `kind` of model, which relies on the `core` inputs and reads the `others` too.

    `limit` is the number of steps, where episodes are short enough to plan for those left.
    """

    kind: str = "linear"
    core: tuple[int, ...] = ()
    others: tuple[int, ...] = ()
    limit: int | None = None

    @property
    def kept(self) -> list[int]:
        return [*self.core, *self.others]

    def built(
        self, spec: EnvSpec, settings: Mapping[str, float], inputs: Any, generator: torch.Generator
    ) -> Representation:
        """The model, behind a selection of the columns of the featurizer `inputs`."""
        kind, core, others, limit = self
        if not self.kept:  # It never plans, so its policy is uniform.
            return FixedFeatures(spec, Traits(), inputs, generator)
        spec = spec if limit is None else replace(spec, horizon=limit, open_ended=False)
        seed, space = generator.initial_seed(), real_space(len(self.kept))
        if kind == "network":
            network = gated_network(len(core), len(others), bool(limit), seed, needs_twins(spec))
            encoder = Selected(inputs.encoder, self.kept, network, clock=bool(limit))
            return LearnedFeatures(spec, settings, encoder.to(inputs.device), generator)
        featurizer: Any
        if kind == "rows":
            featurizer = SelectedRows(inputs, self.kept)
        else:
            then: Any = None
            if kind == "fourier":
                then = concat(Identity(space), Fourier(space, AFFORDABLE, seed=seed))
            featurizer = Crossed(Selected(inputs.encoder, self.kept, then), spec.num_actions)
        featurizer.to(inputs.device)
        traits = (_BANDIT if limit == 1 else fixed_traits(limit)).given(settings)
        if kind == "table":
            table = Tabular(spec, settings, featurizer, limit, min(len(core), AFFORDABLE))
            table.traits = traits if limit == 1 else table.traits
            return table
        if kind == "linear":  # It was chosen over a model that saw the step.
            traits = replace(traits, sharing="always")
        return FixedFeatures(spec, traits, featurizer, generator, Standardizer.by_bulk)


def gated_network(core: int, others: int, clock: bool, seed: int, twins: bool = False) -> MLP:
    """A network of so many inputs. Each of the `others` waits behind a closed gate for evidence."""
    groups = [0] * core + [*range(1, others + 1)] + [0] * clock
    gated: Any = {"penalty": "mcp", "gate_inputs": groups} if others else {}
    network: Any = MLP(real_space(len(groups)), seed=seed, **gated)
    network.suit_values(twins)
    if others:
        network.nets[0].inputs.weight.data[core : core + others] = 0
    return network
