"""What a final policy sees and does: its learned features, or codes, its gates and an episode."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchlmdp.algorithms.base import Algorithm
from torchlmdp.data.dataset import Dataset
from torchlmdp.data.sampler import Sampler
from torchlmdp.envs.base import Environment, GroundTruth
from torchlmdp.evaluation.monitor import Monitor
from torchlmdp.features.gate import Gate
from torchlmdp.features.learned import learned_parts
from torchlmdp.policies.base import Policy, RollIn
from torchlmdp.policies.greedy import ValuePolicy

_EPISODES_PER_POLICY = 20
_MOST_EPISODES = 140
_MOST_ROWS = 500
_MOST_INPUTS = 6


class CodeSample(NamedTuple):
    """The codes [n, c] of n observations, with each one's step [n] and group [n].

    A sample of one `step` is grouped by latent state. One of all steps, whose `step` is None, is
    grouped by the action that the policy took.
    """

    step: int | None
    codes: Tensor
    steps: Tensor
    groups: Tensor

    @property
    def name(self) -> str:
        return "all_steps" if self.step is None else f"step_{self.step}"


@torch.no_grad()
def sample_codes(
    env: Environment, algorithm: Algorithm, policy: Policy, seed: int
) -> tuple[list[CodeSample], int]:
    """Samples of the policy's codes, or else the algorithm's, and the episodes that they took.

    Where latent states are known, the samples are of an early, a middle and a late step.
    Otherwise there is one, of whole episodes of `policy`.
    """

    def encode(observations: Tensor, step: int) -> Tensor | None:
        codes = _network_outputs(policy, observations, step)
        batch = observations.to(algorithm.featurizer.device)
        return algorithm.codes(batch, step) if codes is None else codes

    blank = torch.zeros(1, *env.spec.observation.shape, dtype=env.spec.observation.dtype)
    if encode(blank, env.spec.horizon - 1) is None:
        return [], 0
    monitor, dataset = Monitor(env), Dataset()
    sampler = Sampler(monitor, _MOST_EPISODES, torch.Generator().manual_seed(seed))

    def sample(step: int | None, groups: Tensor) -> CodeSample:
        """The rows of `step`, or of one step after another, thinned evenly."""
        steps = dataset.column("steps").sort().values
        steps = steps if step is None else steps[steps == step]
        rows = torch.linspace(0, len(steps) - 1, min(len(steps), _MOST_ROWS)).round().long()
        codes: Any = [
            encode(chunk.observations, each)
            for each in steps.unique().tolist()
            for chunk in dataset.batches(each)
        ]
        return CodeSample(step, torch.cat(codes).cpu()[rows], steps[rows], groups[rows])

    if not isinstance(env, GroundTruth):
        length = max(algorithm.sampler.steps, 1) / max(algorithm.sampler.episodes, 1)
        episodes = min(math.ceil(_MOST_ROWS / length) + 1, _MOST_EPISODES)
        dataset.add(sampler.rollout(policy, episodes).chunks)
        actions = dataset.column("actions")[dataset.column("steps").argsort(stable=True)]
        return [sample(None, actions.view(len(actions), -1)[:, 0])], sampler.episodes
    dataset.add(sampler.rollout(policy, _EPISODES_PER_POLICY).chunks)
    last, covers, samples = dataset.depth - 1, algorithm.covers(), []
    for step in sorted({min(1, last), (last + 1) // 2, last}):
        # A good policy avoids the bad states, so some episodes end on a uniform action.
        for roll_in in (covers.get(step, policy), RollIn(policy, step - 1)):
            rollout = sampler.rollout(roll_in, _EPISODES_PER_POLICY, stop=step + 1, keep_from=step)
            dataset.add(rollout.chunks)
        samples.append(sample(step, monitor.moves(step)[:, 0]))  # type: ignore[index]
    return samples, sampler.episodes


def _network_outputs(policy: Policy, observations: Tensor, step: int) -> Tensor | None:
    """What the policy's learned encoders give. Hooks reach them behind any selection of inputs."""
    if not (parts := learned_parts(policy)) or not isinstance(policy, ValuePolicy):
        return None
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_hook(lambda _, __, out: outputs.append(out)))
        policy.featurizer.rows(observations.to(policy.featurizer.device), step)
    return torch.cat(outputs, -1) if outputs else None


def input_gates(featurizer: nn.Module) -> dict[str, float]:
    """The size of each gated input's gate, by name: its largest in any trained network."""
    sizes: dict[str, float] = {}
    for part in learned_parts(featurizer):
        for net, strength in zip(part.nets, part.strengths, strict=True):
            if not isinstance(net, Gate) or net.inputs is None or strength.isnan():
                continue
            gates, flatten = net.inputs.weight.detach().abs().flatten(), part.flatten
            names = [*map(flatten.name, range(flatten.width))] if flatten else part.space.names
            if net.inputs.places is None and len(gates) != len(names):  # They cover whole channels.
                names = [f"channel {index}" for index in range(len(gates))]
            places = net.inputs.source(torch.arange(len(gates), device=gates.device))
            for place, size in zip(places.tolist(), gates.tolist(), strict=True):
                sizes[names[place]] = max(size, sizes.get(names[place], 0))
    return sizes


def trace_episode(
    env: Environment, policy: Policy, kept: Iterable[str], seed: int
) -> list[tuple[str, Tensor]]:
    """Named series: inputs [T, 1], then the actions' entries [T, k] and the rewards [T, 1].

    Of many inputs it gives those that were `kept`, and then the first that change.
    """
    (chunk,), *_ = Sampler(env, 1, torch.Generator().manual_seed(seed)).rollout(policy, 1)
    length, names = len(chunk.rewards), env.spec.observation.names
    inputs = chunk.observations.reshape(length, -1)
    changing = (inputs != inputs[0]).any(0).tolist()
    ranks = {name: rank for rank, name in enumerate(kept)}
    order = sorted(range(len(names)), key=lambda i: (ranks.get(names[i], len(ranks)), -changing[i]))
    return [
        *((names[i], inputs[:, [i]]) for i in order[:_MOST_INPUTS]),
        ("Action", env.spec.own_actions(chunk.positions).reshape(length, -1)),
        ("Reward", chunk.rewards[:, None]),
    ]
