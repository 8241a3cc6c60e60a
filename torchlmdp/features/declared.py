"""Finding the observation space that a featurizer was built for."""

from dataclasses import replace

from torch import nn

from torchlmdp.envs.spec import ObservationSpec
from torchlmdp.errors import require
from torchlmdp.features.base import Crossed, FeatureMap
from torchlmdp.features.observed import Identity, PerAction


def declared_space(featurizer: nn.Module) -> ObservationSpec | None:
    """The `space` of a library featurizer, or of the first one inside it; otherwise None."""
    if getattr(featurizer, "_kind", None) is None and not isinstance(featurizer, nn.ModuleList):
        return None  # The user's own module may reshape observations before passing them on.
    space = getattr(featurizer, "space", None)
    if isinstance(space, ObservationSpec):
        return space
    return next(filter(None, map(declared_space, featurizer.children())), None)


def require_reads(featurizer: nn.Module, space: ObservationSpec) -> None:
    """Refuse a featurizer that was built for observations of another shape."""
    own = declared_space(featurizer) or space
    require(
        list(own.shape) == list(space.shape),
        f"featurizer reads observations of shape {list(own.shape)}, but the environment's have "
        f"the shape {list(space.shape)}. Build it from that environment's observation space.",
    )


def name_entries(featurizer: nn.Module, space: ObservationSpec) -> None:
    """Give the column names of `space` to the parts that read it, and have none of their own."""
    for module in featurizer.modules() if space.columns else ():
        own = getattr(module, "space", None)
        if isinstance(own, ObservationSpec) and not own.columns and own.size == space.size:
            vars(module)["space"] = replace(own, columns=space.columns, labels=space.labels)
            vars(module).pop("_entry_names", None)


def passes_entries(featurizer: nn.Module) -> bool:
    """Whether its rows of features are just the observation's entries, in their order."""
    if type(featurizer) is Crossed:
        return type(featurizer.encoder) is Identity and featurizer.encoder._plain
    return type(featurizer) is PerAction


def reads_the_step(featurizer: nn.Module) -> bool:
    """Whether the features may change with the step, as those of a user's own module may."""
    maps = [module for module in featurizer.modules() if isinstance(module, FeatureMap)]
    return any(
        each._kind is None or getattr(each, "clock", False) or not getattr(each, "shared", True)
        for each in maps
    )
