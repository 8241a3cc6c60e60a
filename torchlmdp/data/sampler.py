"""Running policies in an environment, against a budget of episodes or steps."""

import math
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlmdp.data.cutoff import Cutoff
from torchlmdp.data.dataset import Frames, Transitions
from torchlmdp.envs.base import Environment, Step, spec_of
from torchlmdp.errors import InputError, require
from torchlmdp.policies.adapted import adapted
from torchlmdp.policies.base import Policy, choose

_FEWEST_EPISODES = 20  # That a budget in steps allows at first, where there is no time limit.


class Rollout(NamedTuple):
    """The kept transitions, and each episode's return and number of steps.

    A `Sampler` also marks the episodes that it `cut` before their end.
    """

    chunks: list[Transitions]
    returns: Tensor
    lengths: Tensor
    cut: Tensor = torch.zeros(0, dtype=torch.bool)

    @staticmethod
    def joined(parts: "list[Rollout]") -> "Rollout":
        chunks, *by_episode = zip(*parts, strict=True)
        return Rollout([chunk for part in chunks for chunk in part], *map(torch.cat, by_episode))


class Sampler:
    """A learner's only access to its environment, within `episodes` episodes and `steps` steps.

    Either limit may be None. An episode starts only if the steps that are left could finish it,
    unless `cuts` is set. A `Cutoff` stops the episodes of an environment without a time limit.
    Only the environment's own limit counts as `truncated`: a cut of ours sets neither flag.
    """

    def __init__(
        self,
        env: Environment,
        episodes: int | None,
        generator: torch.Generator,
        steps: int | None = None,
        cuts: bool = False,
    ) -> None:
        self._env, self._most_episodes, self._cuts = env, episodes, cuts
        self.spec, self.most_steps, self.generator = spec_of(env), steps, generator
        self.episodes = 0
        self.steps = 0
        usual = self.spec.horizon
        if steps is not None and self.spec.open_ended:
            usual = min(usual, math.ceil(steps / _FEWEST_EPISODES))
        self._cutoff = Cutoff(usual, env.max_steps)

    @property
    def remaining(self) -> int:
        """The episodes that are left. Under a limit on steps this is an estimate."""
        left = math.inf if self._most_episodes is None else self._most_episodes - self.episodes
        if self.most_steps is not None:
            usual = self._cutoff.usual
            length = self.steps / self.episodes if self.steps else usual
            steps = self.most_steps - self.steps
            left = min(left, math.ceil(steps / length) if self._affordable(usual) else 0)
        return int(left)

    @property
    def budget(self) -> int:
        return self.episodes + self.remaining

    @property
    def limit(self) -> str:
        """The budget as a message should name it."""
        if self.most_steps is None:
            return f"episodes={self.budget}"
        return f"steps={self.most_steps}, which allows {self.budget} episodes,"

    @property
    def spent(self) -> float:
        """The share of the budget that is used."""
        shares = (
            self.episodes / (self._most_episodes or math.inf),
            self.steps / (self.most_steps or math.inf),
        )
        return max(shares) if self.remaining else 1.0

    def _affordable(self, stop: int) -> float:
        if self.most_steps is None:
            return math.inf
        steps = self.most_steps - self.steps
        return max(steps // stop, self._cuts and steps > 0)

    @torch.no_grad()
    def rollout(
        self, policy: Policy, episodes: int, *, stop: int | None = None, keep_from: int = 0
    ) -> Rollout:
        """Run `episodes` episodes for at most `stop` steps; keep the steps from `keep_from` on.

        It runs fewer if the steps run out.
        """
        if episodes > self.remaining:
            raise InputError(
                f"{self.limit} is too small: {self.remaining} are left, "
                f"and the next fit needs {episodes}."
            )
        policy, batches, goal = adapted(policy, self.spec), [], self.episodes + episodes
        while wanted := goal - self.episodes:
            if stop is None:
                wanted, longest = self._cutoff.next_batch(wanted)
            else:
                longest = min(stop, self._env.max_steps)
            if not (size := int(min(wanted, self._affordable(longest)))):
                break
            longest = int(min(longest, (self.most_steps or math.inf) - self.steps))
            batch, rewards = self._batch(policy, self._env.batch_size(size), longest, keep_from)
            if stop is None and self.spec.open_ended:
                self._cutoff.record(len(batch.lengths), int(batch.cut.sum()), rewards)
            batches.append(batch)
        return Rollout.joined(batches)

    def uncut(self, latest: Rollout) -> list[float]:
        """Its returns, without that of an episode which the budget's last step may have cut."""
        return latest.returns[: len(latest.returns) - (self.steps == self.most_steps)].tolist()

    def _batch(
        self, policy: Policy, episodes: int, stop: int, keep_from: int
    ) -> tuple[Rollout, Tensor]:
        """Play episodes side by side. Also returns every reward, in the order of the steps."""
        env, generator = self._env, self.generator
        self.episodes += episodes
        observations, legal = env.reset(episodes, generator), env.action_mask()
        _require_finite(observations, "observation", 0)
        state = policy.start(episodes, generator)
        # As in `act`, the last step's rule serves an episode that outlasts the policy's horizon.
        last_rule = policy.spec.horizon - 1
        stand_in = env.max_steps - 1 if self.spec.open_ended else None
        running, owners, rewards = torch.arange(episodes), [], []
        kept = _Recorder(max(keep_from, 0))
        for step in range(stop):
            actions = choose(policy, observations, min(step, last_rule), generator, state, legal)
            if step == kept.first_step:
                kept.add_frames(observations, legal)
            outcome, legal = env.step(actions), env.action_mask()
            if step == stand_in:
                outcome = outcome._replace(truncated=torch.zeros_like(outcome.truncated))
            _require_finite(outcome.rewards, "reward", step)
            _require_finite(outcome.observations, "observation", step + 1)
            owners.append(running)
            rewards.append(outcome.rewards.clone())
            if step >= keep_from:
                kept.add_step(actions, outcome, legal)
            observations, ended = outcome.observations, outcome.terminated | outcome.truncated
            if ended.any():
                going = ~ended
                running, observations = running[going], observations[going]
                state, legal = (None if each is None else each[going] for each in (state, legal))
                if not len(running):
                    break
        episode_of, paid = torch.cat(owners), torch.cat(rewards)
        self.steps += len(paid)
        returns, lengths = episode_of.bincount(paid.double()), episode_of.bincount()
        cut = torch.zeros(episodes, dtype=torch.bool).index_fill_(0, running, True)
        return Rollout(kept.chunks(paid), returns, lengths, cut), paid

    def state(self) -> dict[str, Any]:
        """The counts and the generator, and what the episodes have shown of the environment."""
        return {
            "episodes": self.episodes,
            "steps": self.steps,
            "generator": self.generator.get_state(),
            "cutoff": asdict(self._cutoff) if self.spec.open_ended else None,
            "masked": self.spec.masked,
            "texts": [list(each.codes_of) for each in self.spec.observation.vocabularies],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.episodes, self.steps = state["episodes"], state["steps"]
        self.generator.set_state(state["generator"])
        if cutoff := state.get("cutoff"):
            usual = max(cutoff["usual"], self._cutoff.usual)  # The budget may have been raised.
            self._cutoff = Cutoff(**cutoff | {"usual": usual})
        if state.get("masked"):
            self.spec.mark_masked()
        vocabularies = self.spec.observation.vocabularies
        for vocabulary, texts in zip(vocabularies, state.get("texts", ()), strict=False):
            vocabulary.restore(texts)


class _Recorder:
    """Builds one batch's transitions, so that a step's successor is the next step's start.

    It copies what it is given, since an environment may write each step into the same tensors.
    """

    def __init__(self, first_step: int) -> None:
        self.first_step = first_step
        self._frames: list[Tensor] = []
        self._masks: list[Tensor | None] = []
        self._rows: list[tuple[Tensor, Tensor, Tensor]] = []

    def add_frames(self, observations: Tensor, legal: Tensor | None) -> None:
        self._frames.append(observations.clone())
        self._masks.append(None if legal is None else legal.clone())

    def add_step(self, actions: Tensor, outcome: Step, legal: Tensor | None) -> None:
        self.add_frames(outcome.observations, legal)
        self._rows.append((actions, outcome.terminated.clone(), outcome.truncated.clone()))

    def chunks(self, rewards: Tensor) -> list[Transitions]:
        """`rewards` are those of all the batch's steps, of which the last were kept."""
        if not self._rows:
            return []
        actions, terminated, truncated = map(torch.cat, zip(*self._rows, strict=True))
        starts, *sizes = (frames.shape[0] for frames in self._frames)
        count = len(actions)
        after = torch.arange(starts, starts + count)
        before = torch.cat([torch.arange(starts), after[~(terminated | truncated)]])[:count]
        steps = self.first_step + torch.repeat_interleave(torch.tensor(sizes))
        frames, rewards = Frames.of(self._frames, self._legal()), rewards[-count:].clone()
        return [Transitions(frames, before, after, steps, actions, rewards, terminated, truncated)]

    def _legal(self) -> Tensor | None:
        """Every action was legal until the environment showed its first mask."""
        masks = [mask for mask in self._masks if mask is not None]
        if not masks:
            return None
        unmasked = sum(map(len, self._frames[: len(self._frames) - len(masks)]))
        return torch.cat([masks[0].new_ones(unmasked, masks[0].shape[1]), *masks])


def _require_finite(values: Tensor, what: str, step: int) -> None:
    # The sum is a quick screen; it can overflow, so the entries have the last word.
    if values.is_floating_point() and not math.isfinite(values.sum()):
        require(
            values.isfinite().all(),
            f"The environment gave a NaN or infinite {what} at step {step}.",
        )
