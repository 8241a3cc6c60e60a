"""Do the defaults still solve the sparse lock when its columns differ in scale by 10⁶?

    python -m experiments.benchmarks.rescaled_features [--quick] [--seeds 10] [poem] [sparse_lsvi]

Each column is multiplied by its own factor, log-uniform from 10⁻³ to 10³.
"""

import argparse

import torch

from experiments.common import FIRST_SEED, train
from torchlmdp.features import PerAction

# Each algorithm's own benchmark, in which 9 of 10 seeds should reach 0.95 of optimal.
RUNS = {"poem": ["+exp=sparse"], "sparse_lsvi": ["+exp=sparse_lsvi", "episodes=640"]}


class Rescaled(PerAction):
    """The lock's features, each in a unit of its own."""

    def __init__(self, space, seed, names=None):
        super().__init__(space, names)
        exponents = torch.rand(self.width, generator=torch.Generator().manual_seed(seed)) * 6 - 3
        self.register_buffer("factors", 10**exponents)

    def forward(self, observations, step=0):
        return observations * self.factors

    def rows(self, observations, step, columns=None):
        chosen = slice(None) if columns is None else columns
        return observations[..., chosen] * self.factors[chosen]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNS), metavar="NAME")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--quick", action="store_true")
    given = parser.parse_args()
    for name in given.names:
        shares = []
        for seed in range(FIRST_SEED, FIRST_SEED + (1 if given.quick else given.seeds)):
            result = train(
                *RUNS[name],
                *["env.dim=128"] * given.quick,
                "featurizer._target_=experiments.benchmarks.rescaled_features.Rescaled",
                f"+featurizer.seed={seed}",
                f"seed={seed}",
            )
            shares.append(result["return"] / result["optimal_return"])
            print(f"{name} seed {seed}: {shares[-1]:.3f} of optimal", flush=True)
        passed = sum(share >= 0.95 for share in shares)
        print(f"{name}: {passed} of {len(shares)} seeds reach 0.95 of optimal")
