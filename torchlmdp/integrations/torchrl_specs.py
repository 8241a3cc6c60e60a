"""Reading a TorchRL environment's entries as the library's observations and actions."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from tensordict import NestedKey
from torch import Tensor, nn
from torchrl.data import Binary, Categorical, MultiCategorical, MultiOneHot, OneHot, TensorSpec
from torchrl.envs import EnvBase

from torchlmdp.envs.matching import named_parts
from torchlmdp.envs.observations import ObservationSpec
from torchlmdp.errors import require
from torchlmdp.features.declared import declared_space


class Reader:
    """Joins the entries `keys` of `env`, and turns one-hot codes into indices.

    They keep their order, unless `featurizer` was built for entries of those names in another.
    """

    def __init__(
        self, env: EnvBase, keys: Sequence[NestedKey], featurizer: nn.Module | None
    ) -> None:
        require(isinstance(env, EnvBase), f"env must be a TorchRL env, not a {type(env).__name__}.")
        observed = env.observation_spec_unbatched
        known = list(observed.keys(True, True))
        require(
            keys and all(key in known for key in keys),
            f"in_keys must be among the observations {known}, not {keys!r}.",
        )
        declared = None if featurizer is None else declared_space(featurizer)
        wanted = [] if declared is None else list(named_parts(declared))
        by_name = {key if isinstance(key, str) else "/".join(map(str, key)): key for key in keys}
        keys = [by_name[name] for name in wanted] if by_name.keys() == {*wanted} else keys
        self.keys = list(keys)
        parts = [_space(observed[key]) for key in keys]
        self.space = ObservationSpec.of(parts[0] if len(parts) == 1 else spaces.Tuple(parts))
        self.action_space = _space(env.action_spec_unbatched)
        self._codes = [_code_sizes(observed[key]) for key in keys]
        self._action_code = _code_sizes(env.action_spec_unbatched)
        self._first_rank = len(observed[keys[0]].shape)

    def batch_shape(self, entries: Sequence[Tensor]) -> torch.Size:
        return entries[0].shape[: entries[0].ndim - self._first_rank]

    def observations(self, entries: Sequence[Tensor]) -> Tensor:
        """The entries, with any leading dimensions of n places in all → [n, *shape]."""
        count = self.batch_shape(entries).numel()
        parts = map(_indices, entries, self._codes)
        joined = torch.cat([part.reshape(count, -1).to(self.space.dtype) for part in parts], 1)
        return joined.view(count, *self.space.shape)

    def actions(self, entry: Tensor) -> Tensor:
        return _indices(entry, self._action_code)


def _code_sizes(spec: TensorSpec) -> list[int] | None:
    if isinstance(spec, MultiOneHot):
        return [int(size) for size in spec.nvec]
    return [spec.n] if isinstance(spec, OneHot) else None


def _indices(values: Tensor, sizes: list[int] | None) -> Tensor:
    if sizes is None:
        return values
    return torch.stack([code.long().argmax(-1) for code in values.split(sizes, -1)], -1)


def _space(spec: TensorSpec) -> spaces.Space:
    if isinstance(spec, Binary):
        return spaces.MultiBinary(list(spec.shape))
    if isinstance(spec, MultiOneHot | MultiCategorical):
        return spaces.MultiDiscrete(np.array(torch.as_tensor(spec.nvec).tolist()))
    if isinstance(spec, OneHot | Categorical):
        shape = spec.shape[:-1] if isinstance(spec, OneHot) else spec.shape
        single = shape.numel() == 1
        return spaces.Discrete(spec.n) if single else spaces.MultiDiscrete(np.full(shape, spec.n))
    low = spec.space.low.expand(spec.shape).cpu().numpy()
    high = spec.space.high.expand(spec.shape).cpu().numpy()
    return spaces.Box(low, high, dtype=low.dtype.type)
