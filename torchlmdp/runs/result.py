"""The end of a run: the final evaluation, and what result.json and the dashboard say of it."""

import time
from collections.abc import Sequence
from typing import Any

from torchlmdp import files
from torchlmdp.envs.base import Environment
from torchlmdp.envs.gym import GymEnvironment
from torchlmdp.evaluation.inspection import input_gates, sample_codes, trace_episode
from torchlmdp.evaluation.returns import Measurement, beats_uniform, cut_warnings
from torchlmdp.policies.base import Policy
from torchlmdp.runs.curves import Curves
from torchlmdp.runs.summary import OPTIMUM_TOLERANCE


def final_result(curves: Curves, policy: Policy) -> dict[str, Any]:
    """Evaluate `policy`, complete the dashboard, and return the content of result.json."""
    env, algorithm, tally = curves.env, curves.algorithm, curves.tally
    started, sampler = time.perf_counter(), algorithm.sampler
    final, uniform = curves.evaluate_final(policy)
    samples, code_episodes = sample_codes(env, algorithm, policy, curves.evaluation_seed())
    gates = input_gates(algorithm.featurizer)
    ranked = sorted(filter(gates.get, gates), key=lambda name: -gates[name])
    kept = {name: f"the penalty left its gate open, at {gates[name]:.2g}" for name in ranked}
    kept |= algorithm.kept_inputs()
    episode = trace_episode(env, policy, kept, curves.evaluation_seed())
    threshold = _reward_threshold(env, curves.optimal)
    curves.count_checks()
    result: dict[str, Any] = {
        "format_version": files.FORMAT_VERSION,
        "return": final.value,
        "optimal_return": curves.optimal,
        "uniform_return": uniform.value,
        "reward_threshold": threshold,
        "episodes_to_optimum": episodes_to_optimum(
            tally.return_curve, curves.optimal, uniform.value
        ),
        "episodes": sampler.episodes,
        "steps": sampler.steps,
        "eval_episodes": tally.eval_episodes + code_episodes + 1,
        "check_episodes": tally.check_episodes,
        "seconds": tally.seconds + time.perf_counter() - started,
        "warnings": [
            *algorithm.warnings(),
            *_evaluation_warnings(env, final, uniform, curves.optimal, threshold),
        ],
        "covers": len(algorithm.covers()),
        "selected_features": {str(step): names for step, names in algorithm.selected().items()},
        "kept_inputs": kept,
        "choices": [*filter(None, [curves.config.get("auto")]), *algorithm.choices()],
        "rules": algorithm.rules(),
        "return_curve": tally.return_curve,
        "return_curve_by_steps": tally.steps_curve,
        "regret_curve": tally.regret_curve,
    }
    curves.dashboard.finish(result, tally.coverage, gates, samples, episode)
    return result


def episodes_to_optimum(
    curve: Sequence[Sequence[float]], optimal: float | None, uniform: float
) -> int | None:
    """The episodes from which the curve stays close to the optimum, if it does.

    Close is a share of the optimum's size or of its lead over uniform play, whichever is less.
    Either alone is too lenient where rewards have an offset, or uniform play is ruinous.
    """
    if optimal is None:
        return None
    scale = min((size for size in (abs(optimal), optimal - uniform) if size > 0), default=0)
    reached = None
    for episodes, value in reversed(curve):
        if optimal - value > OPTIMUM_TOLERANCE * scale + 1e-9:
            break
        reached = int(episodes)
    return reached


def _reward_threshold(env: Environment, optimal: float | None) -> float | None:
    """The return at which Gymnasium counts the task as solved, unless it is out of reach."""
    registered = env.instance(0).spec if isinstance(env, GymEnvironment) else None
    if registered is None or registered.reward_threshold is None:
        return None
    threshold = float(registered.reward_threshold)
    return threshold if optimal is None or optimal >= threshold else None


def _evaluation_warnings(
    env: Environment,
    final: Measurement,
    uniform: Measurement,
    optimal: float | None,
    threshold: float | None,
) -> list[str]:
    found = []
    if env.spec.num_actions > 1 and not beats_uniform(final, uniform, optimal):
        found.append(
            f"The policy is no better than uniform play, which earns {uniform.value:.4g}. "
            "Raise the budget, or choose another featurizer or algorithm."
        )
    if threshold is not None and final.value < threshold:
        found.append(
            f"The task is not solved: the return is under the environment's reward_threshold of "
            f"{threshold:.4g}. Raise the budget, unless your settings put that out of reach."
        )
    from_env = env.warnings if isinstance(env, GymEnvironment) else []
    return [*found, *from_env, *cut_warnings(env, final.cut)]
