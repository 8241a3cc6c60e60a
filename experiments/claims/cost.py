"""The cost is polynomial: POEM's episodes and time against k, H and A, on the sparse lock."""

from experiments.claims.study import Study, exponent, learn, log_axes
from torchlmdp.algorithms import POEM
from torchlmdp.envs import SparseLock
from torchlmdp.features import PerAction

DIM = 256
# Live states, horizon and actions. The true features number k = (live + 1)·A.
SWEEPS = {
    "k, by more states": {4 * (live + 1): (live, 8, 4) for live in (2, 3, 5, 9, 15, 23)},
    "H": {horizon: (3, horizon, 4) for horizon in (4, 6, 9, 14, 20, 30, 45)},
    "A, with k = 4A": {actions: (3, 8, actions) for actions in (3, 4, 6, 9, 14, 20, 30)},
}


def run(live, horizon, actions, episodes, seed):
    env = SparseLock(DIM, horizon, actions, live, seed)
    return learn(env, POEM, PerAction(env.spec.observation), episodes, seed)


def main(arguments=None):
    study = Study("cost", __doc__, arguments)
    sweeps, most = SWEEPS, 30_000
    if study.quick:
        sweeps, most = {name: {2: (2, 2, 3)} for name in SWEEPS}, 57
    panels = study.panels(6)
    for (name, locks), upper, lower in zip(sweeps.items(), panels[:3], panels[3:], strict=True):
        episodes, seconds, start = {}, {}, 453
        for size, lock in locks.items():
            episodes[size], seconds[size] = study.needed(run, *lock, start=start, most=most)
            start = 1.4 * episodes[size].value
        for axes, unit, points in (upper, "episodes", episodes), (lower, "CPU seconds", seconds):
            log_axes(axes, f"Against {name}", name, f"{unit} to 0.95 of optimal", list(locks))
            slope = exponent(list(points), [each.value for each in points.values()])
            study.plot(axes, f"exponent {slope}", points)
    return study.save()


if __name__ == "__main__":
    main()
