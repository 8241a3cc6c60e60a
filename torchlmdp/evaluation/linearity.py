"""Whether given features make an environment close to a linear MDP."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchlmdp.data.dataset import Dataset
from torchlmdp.data.sampler import Sampler
from torchlmdp.data.steps import StepData
from torchlmdp.envs.base import Environment
from torchlmdp.errors import InputError, checked_seed, number, require, whole
from torchlmdp.evaluation.monitor import Monitor
from torchlmdp.evaluation.noise_floor import noise_floor
from torchlmdp.features.base import Encoder, Featurizer, as_featurizer
from torchlmdp.features.declared import require_reads
from torchlmdp.logs.actions import numbered
from torchlmdp.logs.episode_log import EpisodeLog
from torchlmdp.logs.logged import LoggedData, episode_steps, layout_of
from torchlmdp.matrices.columns import centre_and_spread
from torchlmdp.memory import require_memory
from torchlmdp.policies.base import Policy, RollIn, UniformPolicy
from torchlmdp.selection.stepwise import select

LINEAR, NOT_LINEAR, UNDECIDED = "linear", "not linear", "undecided"

_FUNCTIONS = 16
_MOST_STEPS = 20
_FEWEST_ROWS = 30
_STANDARD_ERRORS = 3
_SKETCH = 256  # Larger observations are compared through this many random projections.
_WIDEST_DENSE_FIT = 1024
_ONE_PASS_ENTRIES = 2**26  # Whole episodes are kept only while they are this small.
_UNLISTED = (
    "check_linearity compares transitions that took the same action, so it needs few actions. "
    "Those of a Box, or of a large MultiDiscrete space, are too many."
)


class Backup(NamedTuple):
    """A held-out squared `error`, and the noise `floor` if known, as shares of the target's."""

    error: float
    floor: float | None
    verdict: str


class StepCheck(NamedTuple):
    """The backups of `next_state` functions and of the `reward`, from `transitions` at a step."""

    transitions: int
    next_state: Backup
    reward: Backup

    @property
    def verdict(self) -> str:
        found = self.next_state.verdict, self.reward.verdict
        return next(verdict for verdict in (NOT_LINEAR, UNDECIDED, LINEAR) if verdict in found)


@dataclass(frozen=True)
class LinearityReport:
    """The check of each of the `steps`. Print it for a table."""

    steps: dict[int, StepCheck]

    @property
    def verdict(self) -> str:
        """`not linear` if any step is, and otherwise `linear` or `undecided`.

        The linear steps must outnumber those left undecided for want of a noise floor. Steps that
        the roll-in barely reaches count for neither side.
        """
        if self._steps_that_are(NOT_LINEAR):
            return NOT_LINEAR
        blind = sum(self.steps[s].next_state.floor is None for s in self._steps_that_are(UNDECIDED))
        return LINEAR if len(self._steps_that_are(LINEAR)) > blind else UNDECIDED

    def _steps_that_are(self, verdict: str) -> list[int]:
        return [step for step, check in self.steps.items() if check.verdict == verdict]

    def __str__(self) -> str:
        lines = ["step  transitions  next state   floor      reward   floor  verdict"]
        for step, check in self.steps.items():
            cells = "".join(
                f"{part.error:12.3f}"
                + (f"{'?':>8}" if part.floor is None else f"{part.floor:8.3f}")
                for part in (check.next_state, check.reward)
            )
            lines.append(f"{step:4}{check.transitions:13}{cells}  {check.verdict}")
        meaning = {
            NOT_LINEAR: "the features miss something that predicts the next state or the reward",
            LINEAR: "the error is at the noise level, on the states that were reached",
            UNDECIDED: "too little varies, or the noise is unknown; more episodes or a better "
            "roll-in policy may tell",
        }
        lines.append(f"Verdict: {self.verdict}.")
        for verdict, reason in meaning.items():
            if steps := self._steps_that_are(verdict):
                lines.append(f"At steps {steps} {reason}.")
        return "\n".join(lines)


@torch.no_grad()
def check_linearity(
    source: Environment | LoggedData,
    featurizer: Encoder | Featurizer,
    policy: Policy | None = None,
    *,
    episodes: int = 3000,
    steps: Sequence[int] | None = None,
    tolerance: float = 0.05,
    intercept: bool = False,
    seed: int = 0,
) -> LinearityReport:
    """Regress the reward and random functions of the next state on the features, step by step.

    An environment is run for `episodes` episodes per step, following `policy` (uniform by default)
    and then acting uniformly. `steps` defaults to at most 20, evenly spaced. A step is `not linear`
    when its held-out error is clearly more than `tolerance` above the noise floor. As in a linear
    MDP, the features must supply any constant themselves, unless `intercept` is set.
    """
    tolerance = number("tolerance", tolerance, 0, 1)
    generator = torch.Generator().manual_seed(checked_seed("seed", seed))
    samples: Iterator[tuple[int, Dataset, Tensor | None]]
    if isinstance(source, Environment):
        episodes = whole("episodes", episodes, _FEWEST_ROWS)
        require_reads(featurizer, source.spec.observation)
        require(source.spec.terms is None, _UNLISTED)
        features = as_featurizer(featurizer, source.spec.num_actions)
        chosen = _chosen_steps(steps, source.spec.horizon)
        samples = _sampled(source, policy, chosen, episodes, generator)
    elif isinstance(source, LoggedData):
        require(policy is None, "policy has no use with logged data. Leave it out.")
        actions = getattr(featurizer, "num_actions", None)
        coded = numbered(source, layout_of(source, featurizer), actions)
        require(coded.spec.terms is None, _UNLISTED)
        features = as_featurizer(featurizer, coded.spec.num_actions)
        stored = EpisodeLog(source, coded, episode_steps(source)).dataset
        chosen = _chosen_steps(steps, stored.depth)
        episodes = max(map(stored.count, chosen))
        samples = ((step, stored, None) for step in chosen)
    else:
        raise InputError(
            f"source must be an Environment or LoggedData, not a {type(source).__name__}. "
            "Wrap a Gymnasium environment in torchlmdp.envs.GymEnvironment."
        )
    require_memory(
        16 * episodes * features.width,
        f"episodes={episodes} with {features.width} features",
        "Use fewer of either.",
    )
    checks = {
        step: _check_step(dataset, latent, step, features, tolerance, intercept, generator)
        for step, dataset, latent in samples
        if dataset.count(step) >= _FEWEST_ROWS
    }
    require(checks, f"steps {chosen} have under {_FEWEST_ROWS} transitions each. Gather more.")
    return LinearityReport(checks)


def _chosen_steps(steps: Sequence[int] | None, horizon: int) -> list[int]:
    if steps is None:
        return torch.linspace(0, horizon - 1, min(horizon, _MOST_STEPS)).round().long().tolist()
    chosen = sorted({whole("steps", step, 0) for step in steps})
    require(chosen and chosen[-1] < horizon, f"steps must be some of 0 … {horizon - 1}.")
    return chosen


def _sampled(
    env: Environment,
    policy: Policy | None,
    steps: list[int],
    episodes: int,
    generator: torch.Generator,
) -> Iterator[tuple[int, Dataset, Tensor | None]]:
    entries = episodes * (steps[-1] - steps[0] + 2) * env.spec.observation.size
    one_pass = policy is None and entries <= _ONE_PASS_ENTRIES
    for served in [steps] if one_pass else [[step] for step in steps]:
        monitor = Monitor(env)
        roll_in = RollIn(policy or UniformPolicy(env.spec), served[0])
        rollout = Sampler(monitor, episodes, generator).rollout(
            roll_in, episodes, stop=served[-1] + 1, keep_from=served[0]
        )
        dataset = Dataset(rollout.chunks)
        yield from ((step, dataset, monitor.moves(step)) for step in served)


def _check_step(
    dataset: Dataset,
    latent: Tensor | None,
    step: int,
    featurizer: Featurizer,
    tolerance: float,
    intercept: bool,
    generator: torch.Generator,
) -> StepCheck:
    device = featurizer.device
    if not featurizer.calibrated:
        featurizer = copy.deepcopy(featurizer)
        featurizer.calibrate(dataset.gather(step, lambda chunk: chunk.observations).to(device))
    features = StepData(dataset, featurizer, step).features().cpu()
    actions = dataset.gather(step, lambda chunk: chunk.actions)
    rewards = dataset.gather(step, lambda chunk: chunk.rewards).double()
    terminated = dataset.gather(step, lambda chunk: chunk.terminated)
    if latent is None:
        points, successors = _points(dataset, step, generator)
        weights = torch.randn(points.shape[1], _FUNCTIONS, generator=generator)
        phases = 2 * math.pi * torch.rand(_FUNCTIONS, generator=generator)
        values = (successors @ weights / math.sqrt(len(weights)) + phases).cos().double()
    else:
        # The backup of any function of the next observation is that of a function of its state,
        # and these carry none of the observation's noise.
        points, after = latent[:, :1], latent[:, 1].unique(return_inverse=True)[1]
        values = torch.randn(int(after.max()) + 1, _FUNCTIONS, generator=generator).double()[after]
    values[terminated] = 0
    values = values - values[:1]  # A constant becomes exactly zero, whatever the rounding.
    targets = torch.cat([values - values.mean(0), rewards[:, None]], 1)
    targets /= targets.square().mean(0).sqrt().clamp(min=1e-30)

    floors, known = noise_floor(targets, points, actions, None if latent is None else latent[:, 0])
    held_out = torch.randperm(len(targets), generator=generator) < len(targets) // 3
    blocks = actions if featurizer.blocks > 1 else torch.zeros_like(actions)
    errors = _errors(features, targets, blocks, ~held_out, intercept, generator)
    next_state, reward = (
        _judged(errors[:, part].mean(1), floors[:, part].mean(1), known, held_out, tolerance)
        for part in (slice(_FUNCTIONS), slice(_FUNCTIONS, None))
    )
    # A small error proves nothing where the held-out rows hold nothing to predict.
    signal = targets[held_out].square().mean(0)
    if max(signal[:_FUNCTIONS].mean(), signal[_FUNCTIONS]) < 0.5:
        next_state = next_state._replace(verdict=UNDECIDED)
    return StepCheck(len(targets), next_state, reward)


def _points(dataset: Dataset, step: int, generator: torch.Generator) -> list[Tensor]:
    """The observations before and after the step, as standardised vectors [n, c]."""
    size = math.prod(dataset.chunks[0].frames.shape)
    sketch = torch.randn(size, _SKETCH, generator=generator) if size > _SKETCH else None

    def vectors(observations: Tensor) -> Tensor:
        flat = observations.reshape(len(observations), -1).float()
        return flat if sketch is None else flat @ sketch

    both = [
        dataset.gather(step, lambda chunk: vectors(chunk.observations)),
        dataset.gather(step, lambda chunk: vectors(chunk.next_observations)),
    ]
    return [(points - points[:1]) / centre_and_spread(points)[1] for points in both]


def _errors(
    features: Tensor,
    targets: Tensor,
    blocks: Tensor,
    fitted: Tensor,
    intercept: bool,
    generator: torch.Generator,
) -> Tensor:
    """[n, T]: squared errors of a fit to the rows `fitted`, on selected columns or on all."""
    # Selection has an intercept of its own. Random signs on whole rows make that useless, and
    # leave a regression through the origin as it was.
    signs = 2 * torch.randint(2, (int(fitted.sum()), 1), generator=generator) - 1
    signs = signs.abs() if intercept else signs
    columns = select(features[fitted] * signs, targets[fitted] * signs, blocks[fitted]).columns
    designs = [features[:, columns]]
    if len(columns) < features.shape[1] <= _WIDEST_DENSE_FIT:
        designs.append(features)
    candidates = []
    for design in designs:
        design = torch.cat([design.double(), targets.new_ones(len(design), int(intercept))], 1)
        errors, score = torch.empty_like(targets), targets.new_zeros(targets.shape[1])
        for block in blocks.unique():
            rows = blocks == block
            weights, cost = _ridge(design[rows & fitted], targets[rows & fitted])
            errors[rows] = (design[rows] @ weights - targets[rows]).square()
            score += cost
        candidates.append((errors, score))
    errors, scores = map(torch.stack, zip(*candidates, strict=True))
    return errors.take_along_dim(scores.argmin(0)[None, None], 0)[0]


def _ridge(design: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Weights [c, T] at each target's likeliest ridge, and its −2 log marginal likelihood [T]."""
    scales = design.norm(dim=0)
    scales = torch.where(scales > 0, scales, 1)
    rows, squares = design / scales, targets.square().sum(0)
    spectrum, basis = torch.linalg.eigh(rows.T @ rows)
    spectrum, turned = spectrum.clamp(min=0)[:, None], basis.T @ (rows.T @ targets)
    ridges = torch.logspace(-8, 1, 19).to(spectrum)
    grid = ridges[:, None, None]
    left = (squares - (turned.square() / (spectrum + grid)).sum(1)).clamp(min=1e-6 * squares)
    cost, best = (len(rows) * (left + 1e-300).log() + (spectrum / grid).log1p().sum(1)).min(0)
    return basis @ (turned / (spectrum + ridges[best])) / scales[:, None], cost


def _judged(
    errors: Tensor, floors: Tensor, known: bool, held_out: Tensor, tolerance: float
) -> Backup:
    """Compare each row's error with its floor, which is an upper bound unless `known`."""
    error = float(errors[held_out].mean())
    floor = float(floors[held_out].nanmean()) if known else math.nan
    compared = ~floors.isnan()
    excess, in_sample = ((errors - floors)[rows & compared] for rows in (held_out, ~held_out))
    margin = _STANDARD_ERRORS * excess.std() / math.sqrt(len(excess)) if len(excess) > 1 else 1e30
    # Too few samples for the features raise the held-out error, but not the error in sample.
    if excess.mean() > max(margin, tolerance) and in_sample.mean() > tolerance:
        verdict = NOT_LINEAR
    elif error <= tolerance or error - floor <= tolerance:
        verdict = LINEAR
    else:
        verdict = UNDECIDED
    return Backup(error, None if math.isnan(floor) else floor, verdict)
