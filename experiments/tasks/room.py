"""An empty 6 × 6 room with MiniGrid's moves, seen as the indicator of the cell and the heading."""

import torch
from gymnasium.spaces import Box

from torchlmdp.envs import Environment, EnvSpec, ObservationSpec, Step

_MOVES = torch.tensor([[1, 0], [0, 1], [-1, 0], [0, -1]])


class Room(Environment):
    """Actions 0 and 1 turn, 2 moves, and the rest do nothing. The far corner pays 1."""

    def __init__(self, side=6, horizon=15, actions=7):
        self.side = side
        self.spec = EnvSpec(ObservationSpec.of(Box(0, 1, (4 * side**2 + 1,))), actions, horizon)

    def observe(self):
        states = (self.places[:, 0] * self.side + self.places[:, 1]) * 4 + self.headings
        return torch.nn.functional.pad(torch.eye(4 * self.side**2)[states], (0, 1), value=1)

    def reset(self, episodes, generator):
        self.places, self.headings = torch.zeros(episodes, 2).long(), torch.zeros(episodes).long()
        self.time = 0
        return self.observe()

    def step(self, actions):
        self.time += 1
        self.headings = (self.headings + (actions == 1).long() - (actions == 0).long()) % 4
        moved = self.places + _MOVES[self.headings] * (actions == 2)[:, None]
        self.places = moved.clamp(0, self.side - 1)
        won = (self.places == self.side - 1).all(1)
        cut = ~won & (self.time == self.spec.horizon)
        outcome, going = Step(self.observe(), won.double(), won, cut), ~(won | cut)
        self.places, self.headings = self.places[going], self.headings[going]
        return outcome
