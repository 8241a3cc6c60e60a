"""Finding the observation space that a featurizer was built for."""

from dataclasses import replace

from torch import nn

from torchlmdp.envs.matching import named_parts
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import require
from torchlmdp.features.base import Crossed, FeatureMap
from torchlmdp.features.observed import Identity, PerAction, computes_as


def declared_space(featurizer: nn.Module) -> ObservationSpec | None:
    """The `space` of a library featurizer, or of the first one inside it; otherwise None."""
    if not _as_built_in(featurizer) and not isinstance(featurizer, nn.ModuleList):
        return None  # The user's own module may reshape observations before passing them on.
    space = getattr(featurizer, "space", None)
    if isinstance(space, ObservationSpec):
        return space
    return next(filter(None, map(declared_space, featurizer.children())), None)


def reading_layout(featurizer: nn.Module, space: ObservationSpec) -> ObservationSpec:
    """The layout in which `featurizer` needs observations of `space`: its own order of names."""
    declared = declared_space(featurizer) or space
    same_keys = named_parts(space) and named_parts(space) == named_parts(declared)
    return declared if same_keys and any(declared.paths) else space


def require_reads(featurizer: nn.Module, space: ObservationSpec) -> None:
    """Refuse a featurizer that was built for another shape, or another order of named entries."""
    declared = declared_space(featurizer) or space
    remedy = "Build it from that environment's observation space."
    require(
        list(declared.shape) == list(space.shape),
        f"featurizer reads observations of shape {list(declared.shape)}, but the environment's "
        f"have the shape {list(space.shape)}. {remedy}",
    )
    wanted, given = list(named_parts(declared)), list(named_parts(space))
    require(
        wanted == given or not {*wanted} & {*given},
        f"featurizer reads the entries {wanted[:10]}, in that order, but the environment's are "
        f"{given[:10]}. {remedy}",
    )


def name_entries(featurizer: nn.Module, space: ObservationSpec) -> None:
    """Give the column names of `space` to the parts that read it, and have none of their own."""
    for module in featurizer.modules() if space.columns else ():
        declared = getattr(module, "space", None)
        if (
            isinstance(declared, ObservationSpec)
            and not declared.columns
            and declared.size == space.size
        ):
            vars(module)["space"] = replace(declared, **space.naming)
            vars(module).pop("_entry_names", None)


def passes_entries(featurizer: nn.Module) -> bool:
    """Whether its rows of features are just the observation's entries, in their order."""
    if computes_as(featurizer, Crossed):
        featurizer = featurizer.encoder  # type: ignore[assignment]
        plain = computes_as(featurizer, Identity) and bool(featurizer._plain)
    else:
        plain = computes_as(featurizer, PerAction)
    return bool(plain) and (featurizer.origin is None or not featurizer.origin.any())  # type: ignore[operator]


def reads_the_step(featurizer: nn.Module) -> bool:
    """Whether the features may change with the step, as those of a user's own module may."""
    maps = [module for module in featurizer.modules() if isinstance(module, FeatureMap)]
    return any(
        not _as_built_in(each) or getattr(each, "clock", False) or not getattr(each, "shared", True)
        for each in maps
    )


def _as_built_in(module: nn.Module) -> bool:
    """Whether it is one of the library's modules, or a subclass that gives the same features."""
    kinds = [each for each in type(module).__mro__ if getattr(each, "_kind", None)]
    return bool(kinds) and computes_as(module, kinds[0])
