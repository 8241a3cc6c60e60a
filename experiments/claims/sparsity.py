"""Sparsity pays: episodes to 0.95 of optimal on the sparse lock, against the features offered.

It takes over an hour, and goes on from wherever it is stopped. --stored draws what it has.
"""

from contextlib import suppress

from experiments.claims.study import Study, UnmeasuredError, learn, log_axes
from torchlmdp.algorithms import LSVIUCB, POEM, SparseLSVI
from torchlmdp.envs import SparseLock
from torchlmdp.features import PerAction

ALGORITHMS = {"POEM": POEM, "sparse LSVI": SparseLSVI, "LSVI-UCB": LSVIUCB}
TRUE_SUPPORT = 24  # At this dimension the lock shows its true features and nothing else.
BETAS = 0.3, 1.0, 3.0


def run(name, beta, dim, horizon, episodes, seed):
    env = SparseLock(dim, horizon, seed=seed)
    options = {} if beta is None else {"beta": beta}
    return learn(env, ALGORITHMS[name], PerAction(env.spec.observation), episodes, seed, **options)


def main(arguments=None):
    study = Study("sparsity", __doc__, arguments)
    dims, horizon, most = (64, 256, 1024, 16_384, 262_144), 10, 3620
    if study.quick:
        dims, horizon, most = (32,), 2, 28
    left, right = study.panels(2)
    offered = "candidate features, d (24 matter)"
    log_axes(left, "Episodes", offered, "episodes to 0.95 of optimal", dims)
    log_axes(right, "Time", offered, "CPU seconds at that budget", dims)

    def sweep(name, beta, dims, start, growth=1):
        episodes, seconds = {}, {}
        with suppress(UnmeasuredError):
            for dim in dims:
                found = study.needed(run, name, beta, dim, horizon, start=start, most=most)
                episodes[dim], seconds[dim] = found
                start = growth * episodes[dim].value
        return episodes, seconds

    def best_beta(dim, start):
        return study.best(BETAS, lambda beta: sweep("LSVI-UCB", beta, [dim], start)[0][dim])

    def draw(label, curves, **style):
        for axes, points in zip((left, right), curves, strict=True):
            study.plot(axes, label, points, **style)

    beta = best_beta(TRUE_SUPPORT, 320)
    told = sweep("LSVI-UCB", beta, [TRUE_SUPPORT], 320)
    level = [dict.fromkeys(dims, each[TRUE_SUPPORT]) for each in told]
    draw(f"LSVI-UCB told the support, β = {beta:g}", level, color="grey", ls="--")
    beta = best_beta(dims[0], 320)
    draw(f"dense LSVI-UCB, β = {beta:g}", sweep("LSVI-UCB", beta, dims[:3], 320, 3))
    draw("sparse LSVI", sweep("sparse LSVI", None, dims[:4], 640))
    draw("POEM", sweep("POEM", None, dims, 1280))
    for axes in left, right:  # Room for the legend.
        low, high = axes.get_ylim()
        axes.set_ylim(low, high * (high / low) ** 0.4)
    return study.save()


if __name__ == "__main__":
    main()
