"""Time the emulator's program against cvxpy, on transitions of the signed lock.

    python experiments/benchmarks/emulator_speed.py [--quick] [--threads 1]

Every sampled next state is an anchor, and the start is the least-squares embedding, which has
negative predictions. cvxpy runs Clarabel, an interior-point solver, and SCS, a first-order one.
The table's objective and violations are recomputed here from the vectors that each returns.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import torch
from threadpoolctl import threadpool_limits

from torchlmdp.envs import SignedLock
from torchlmdp.solvers import emulator_program

STEP = 2
TOL = 1e-4
RIDGE = 1e-4  # The program's ridge, as a share of the median Gram diagonal.


class Program(NamedTuple):
    features: np.ndarray  # [n, k]
    targets: np.ndarray  # [m, T]
    weights: np.ndarray  # [k, T]
    start: np.ndarray  # [m, k]
    tolerances: np.ndarray  # [T]
    mass: float

    def gram(self) -> np.ndarray:
        return self.features.T @ self.features / len(self.features)

    def metric(self) -> np.ndarray:
        gram = self.gram()
        return gram + RIDGE * np.quantile(gram.diagonal(), 0.5, method="lower") * np.eye(len(gram))


def make_program(samples: int, seed: int) -> Program:
    """Roll in with the optimal policy, act uniformly once, and keep the true features."""
    env, generator = SignedLock(dim=256, seed=seed), torch.Generator().manual_seed(seed)
    observations = env.reset(samples, generator)
    for step in range(STEP):
        actions = env.optimal_action_values().argmax(1)
        if step == STEP - 1:  # Half stray from the best path, so that every state is sampled.
            actions[::2] = torch.randint(
                env.spec.num_actions, actions[::2].shape, generator=generator
            )
        observations = env.step(actions).observations
    actions = torch.randint(env.spec.num_actions, (samples,), generator=generator)
    support = env.true_support()
    features = observations[torch.arange(samples), actions][:, support[STEP]].double().numpy()
    targets = env.step(actions).observations.mean(1)[:, support[STEP + 1]].double().numpy()
    start = np.linalg.pinv(features).T
    weights = start.T @ targets
    # The mean squared error that noise alone leaves in a least-squares fit.
    noise = ((targets - features @ weights) ** 2).mean(0) * features.shape[1] / samples
    return Program(features, targets, weights, start, noise, 1.05 * np.abs(start).sum())


def with_torchlmdp(program: Program) -> np.ndarray:
    fit = emulator_program(*program[:4], tolerances=program.tolerances, mass=program.mass, tol=TOL)
    if fit.report.widening != 1:
        raise SystemExit("This sample gives an infeasible program. Use more samples.")
    return fit.vectors.numpy()


def with_cvxpy(program: Program, solver: str, **options: float) -> np.ndarray:
    """Solve for m times the vectors, which are of size one, with the errors through √Gram."""
    features, targets, weights, start, tolerances, mass = program
    m = len(start)
    vectors = cp.Variable(start.shape)
    errors = (weights.T - targets.T @ vectors / m) @ np.linalg.cholesky(program.gram())
    distance = cp.sum_squares((vectors - m * start) @ np.linalg.cholesky(program.metric()))
    constraints = [
        vectors @ features.T >= 0,
        cp.sum(cp.abs(vectors)) / (m * mass) <= 1,
        cp.norm(cp.multiply(errors, 1 / np.sqrt(tolerances)[:, None]), 2, axis=1) <= 1,
    ]
    cp.Problem(cp.Minimize(distance), constraints).solve(solver, canon_backend="SCIPY", **options)
    return vectors.value / m


def describe(program: Program, vectors: np.ndarray) -> str:
    """Return the objective, and each constraint's relative violation."""
    change, predictions = vectors - program.start, program.features @ vectors.T
    errors = ((program.features @ program.weights - predictions @ program.targets) ** 2).mean(0)
    violations = (
        -predictions.min() / np.abs(predictions).max(1).mean(),
        np.abs(vectors).sum() / program.mass - 1,
        (errors / program.tolerances).max() - 1,
    )
    objective = ((change @ program.metric()) * change).sum()
    return f"{objective:>11.5e} " + " ".join(f"{max(0, value):>8.1e}" for value in violations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a small problem, for a smoke test")
    parser.add_argument("--samples", type=int, default=300, help="transitions, and so anchors")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    program = make_program(60 if args.quick else args.samples, args.seed)
    solvers: dict[str, Callable[[], np.ndarray]] = {
        "torchlmdp": lambda: with_torchlmdp(program),
        "cvxpy, Clarabel": lambda: with_cvxpy(
            program, cp.CLARABEL, tol_gap_rel=TOL, tol_feas=TOL, max_threads=args.threads
        ),
        "cvxpy, SCS": lambda: with_cvxpy(program, cp.SCS, eps_abs=TOL, eps_rel=TOL),
    }
    (n, k), (m, coordinates) = program.features.shape, program.targets.shape
    print(f"n = {n}, m = {m}, k = {k}, T = {coordinates}, tol = {TOL:g}, {args.threads} thread(s)")
    print("solver            wall s    CPU s  wall ratio   objective     sign     mass      fit")
    print(f"{'the start':<45} {describe(program, program.start)}")
    ours = None
    with threadpool_limits(args.threads):
        for name, solve in solvers.items():
            wall, cpu = time.perf_counter(), time.process_time()
            vectors = solve()
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            ours = ours or wall
            timing = f"{name:<15} {wall:>8.3f} {cpu:>8.3f} {wall / ours:>10.1f}×"
            print(f"{timing} {describe(program, vectors)}", flush=True)


if __name__ == "__main__":
    main()
