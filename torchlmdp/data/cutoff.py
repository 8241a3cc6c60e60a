"""Where to stop the learning episodes of an environment that has no time limit."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class Cutoff:
    """Stops episodes after `usual` steps, and now and then lets one run on, up to `most`.

    The environment may never end an episode, so a cut keeps resets coming. But a cut could hide
    the task's end or a late reward. So whenever the number of `cut` episodes has grown fourfold,
    one episode is a probe, with as many steps as they had together, and at least two of them. If it
    ends, or finds the first change in reward, `usual` becomes twice the steps that this took.
    """

    usual: int
    most: int
    ended: int = 0
    cut: int = 0
    probe_at: int = 1

    @property
    def _probing(self) -> bool:
        return self.cut >= self.probe_at

    def next_batch(self, episodes: int) -> tuple[int, int]:
        """How many of `episodes` may start together, and the steps that each may take."""
        if self.usual == self.most:
            return episodes, self.most
        if self._probing:
            return 1, min(max(2, self.cut) * self.usual, self.most)
        return min(episodes, self.probe_at - self.cut + self.ended), self.usual

    def record(self, episodes: int, cut: int, rewards: Tensor) -> None:
        """Take in the batch that `next_batch` allowed. `rewards` are those of all its steps."""
        if self._probing:
            self.probe_at = 4 * self.cut
            first_change = int((rewards != rewards[0]).int().argmax()) + 1
            needed = first_change if cut else len(rewards)
            if needed > self.usual:
                self.usual = min(2 * needed, self.most)
        self.ended += episodes - cut
        self.cut += cut
