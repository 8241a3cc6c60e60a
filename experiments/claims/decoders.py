"""Trees are easy, parities hard: POEM on conjunctions, for both decoders of a lock with H = 5.

A state that two parities spell depends on all n bits, so it needs conjunctions of depth n. The last
panels put PCID, with its best number of clusters, beside POEM with learned softmax features on
PCID's own locks, at H = 10.
"""

from experiments.claims.study import Study, learn, log_axes
from torchlmdp.algorithms import PCID, POEM
from torchlmdp.envs import PCIDLock, TreeLock
from torchlmdp.features import Conjunctions, Identity, Softmax

# Bits, depth, and whether the decoder is a parity.
PARITIES = {bits: (bits, bits, True) for bits in (2, 4, 6, 8)}
SWEEPS = {
    "bits": {
        "tree of depth 2": {bits: (bits, 2, False) for bits in (4, 8, 16, 32, 64)},
        "parities": PARITIES,
    },
    "depth": {
        "tree on 8 bits": {depth: (8, depth, False) for depth in (2, 3, 4)},
        "parities": PARITIES,
    },
}
NOISES = "bernoulli", "gaussian"


def run(bits, depth, parity, episodes, seed):
    env = TreeLock(bits, depth, parity, horizon=5, seed=seed)
    return learn(env, POEM, Conjunctions(env.spec.observation, depth), episodes, seed)


def run_pcid_lock(noise, states, horizon, episodes, seed):
    """PCID with `states` clusters, or POEM on softmax features if that is 0."""
    env = PCIDLock(horizon, noise, seed=seed)
    if states:
        return learn(env, PCID, Identity(env.spec.observation), episodes, seed, states=states)
    return learn(env, POEM, Softmax(env.spec.observation, horizon, seed=seed), episodes, seed)


def main(arguments=None):
    study = Study("decoders", __doc__, arguments)
    sweeps, most, horizon, budgets = SWEEPS, 20_480, 10, (160, 640, 2560, 10_240)
    if study.quick:
        sweeps = {name: {"parities": {2: PARITIES[2]}} for name in SWEEPS}
        most, horizon, budgets = 40, 1, (30,)
    panels = study.panels(6).reshape(2, 3).T
    for (name, decoders), (upper, lower) in zip(sweeps.items(), panels, strict=False):
        ticks = sorted({x for locks in decoders.values() for x in locks})
        log_axes(upper, f"Against {name}", name, "episodes to 0.95 of optimal", ticks)
        log_axes(lower, f"Against {name}", name, "CPU seconds at that budget", ticks)
        for decoder, locks in decoders.items():
            episodes, seconds, start = {}, {}, 905
            for x, lock in locks.items():
                episodes[x], seconds[x] = study.needed(run, *lock, start=start, most=most)
                start = episodes[x].value * (1 if name == "bits" and not lock[2] else 2)
            study.plot(upper, decoder, episodes)
            study.plot(lower, decoder, seconds)
    for axes, noise in zip(panels[2], NOISES, strict=True):
        log_axes(axes, f"PCID's {noise} lock", "episodes", "share of optimal", budgets, "linear")

        def curve(states, noise=noise):
            return {
                n: study.mean("share", run_pcid_lock, noise, states, horizon, n) for n in budgets
            }

        best = study.best((3, 4, 6), lambda states: -sum(x.value for x in curve(states).values()))
        study.plot(axes, f"PCID, {best} clusters", curve(best))
        study.plot(axes, "POEM, softmax", curve(0))
        axes.set_ylim(0, 1.05)
    return study.save()


if __name__ == "__main__":
    main()
