"""A lock whose state is a decision tree, or two parities, of the observed bits."""

import torch
from gymnasium.spaces import MultiBinary
from torch import Tensor

from torchlmdp.envs.latent import LatentEnvironment
from torchlmdp.envs.locks import lock_model
from torchlmdp.errors import checked_seed, require, whole
from torchlmdp.memory import require_memory


class TreeLock(LatentEnvironment):
    """The sparse lock's latent model, seen as `bits` bits.

    Each step has a random complete tree of the given `depth`, whose leaves are dealt evenly to the
    states. The observation is uniform over the state's leaves. With `parity`, each step instead
    splits the bits into random halves, and their two parities spell the state in binary.
    """

    def __init__(
        self,
        bits: int = 16,
        depth: int = 3,
        parity: bool = False,
        horizon: int = 12,
        actions: int = 4,
        live: int = 3,
        seed: int = 0,
    ) -> None:
        bits = whole("bits", bits, 2)
        require(isinstance(parity, bool), f"parity must be true or false, not {parity!r}.")
        generator = torch.Generator().manual_seed(checked_seed("seed", seed))
        model = lock_model(horizon, actions, live, generator)
        super().__init__(model, MultiBinary(bits))
        horizon, states = model.rewards.shape[:2]
        self._codes: list[_Tree] | list[_Parities]
        if parity:
            require(states == 4, f"live must be 3 with parity, to make four states, not {live}.")
            self._codes = [_Parities(bits, generator) for _ in range(horizon)]
            return
        depth = whole("depth", depth, (states - 1).bit_length())
        require(depth <= bits, f"depth must be at most bits={bits}, not {depth}.")
        require_memory(
            2.0 ** min(depth, 64) * bits * (horizon + 16), f"depth={depth}", "Lower depth."
        )
        self._codes = [_Tree(bits, depth, states, generator) for _ in range(horizon)]

    def _emit(self, states: Tensor, step: int) -> Tensor:
        shape = len(states), self.spec.observation.size
        bits = torch.randint(2, shape, generator=self._generator, dtype=torch.int8)
        return self._codes[step].write(states, bits, self._generator)


class _Tree:
    def __init__(self, bits: int, depth: int, states: int, generator: torch.Generator) -> None:
        # A row for each node: the bits on its path, and −1 for those not yet read.
        paths = torch.full((1, bits), -1, dtype=torch.int8)
        for _ in range(depth):
            read = torch.multinomial((paths < 0).float(), 1, generator=generator)
            paths = torch.cat([paths.scatter(1, read, 0), paths.scatter(1, read, 1)])
        # Leaf i belongs to state i mod S.
        self._leaves = paths[torch.randperm(len(paths), generator=generator)]
        self._counts = (torch.arange(len(paths)) % states).bincount()

    def write(self, states: Tensor, bits: Tensor, generator: torch.Generator) -> Tensor:
        """Overwrite the path to one of each state's leaves in the fair `bits`."""
        choice = torch.randint(2**62, states.shape, generator=generator) % self._counts[states]
        paths = self._leaves[states + len(self._counts) * choice]
        return torch.where(paths < 0, bits, paths)


class _Parities:
    def __init__(self, bits: int, generator: torch.Generator) -> None:
        self._halves = torch.randperm(bits, generator=generator)[: bits - bits % 2].view(2, -1)

    def write(self, states: Tensor, bits: Tensor, generator: torch.Generator) -> Tensor:
        """Flip one of the fair `bits` in each half whose parity is not the state's digit."""
        digits = torch.stack([states // 2, states % 2], 1)
        bits[:, self._halves[:, 0]] ^= ((bits[:, self._halves].sum(-1) + digits) % 2).to(bits.dtype)
        return bits
