"""A double DQN whose one reward is the elliptical bonus, on Fourier features of a maze's state."""

import copy

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import nn

from torchlmdp.features import Fourier
from torchlmdp.heads import EllipticalBonus

DISCOUNT, EPSILON, BATCH, UPDATES, SYNCHRONY = 0.97, 0.1, 128, 2, 50
BOUNDS = np.float32([8, 8, 20, 20])  # Wide for the speed, so that the place counts for more.


def explore(env, moves, hold, steps, seed):
    """Returns each held move's state, its place in `moves` and its next state, and the starts."""
    torch.manual_seed(seed)
    generator, count = torch.Generator().manual_seed(seed), steps // hold
    features = Fourier(Box(-BOUNDS, BOUNDS), 256, seed=seed)
    bonus = EllipticalBonus(features.width)
    network = nn.Sequential(nn.Linear(features.width, 128), nn.ReLU(), nn.Linear(128, len(moves)))
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 1e-3)
    states, coded = torch.empty(2, count, 4), torch.empty(2, count, features.width)
    actions, starts = torch.empty(count, dtype=torch.long), []
    for now in range(count):
        if now % (env.spec.horizon // hold) == 0:
            starts.append(state := env.reset(1, generator))
        states[0, now], coded[0, now] = state, features(state)
        greedy = network(coded[0, now]).argmax()
        actions[now] = torch.randint(len(moves), ()) if torch.rand(()) < EPSILON else greedy
        for _ in range(hold):
            state = env.step(moves[actions[now, None]]).observations
        states[1, now], coded[1, now] = state, features(state)
        bonus.update(coded[1, now, None])
        for rows in torch.randint(now + 1, (UPDATES, BATCH)):
            before, after = coded[:, rows]
            with torch.no_grad():  # Taken at replay, so that no bonus is stale.
                novelty = bonus(after)
                future = target(after).gather(1, network(after).argmax(1, True))[:, 0]
            values = network(before).gather(1, actions[rows, None])[:, 0]
            wanted = novelty / novelty.mean() - 1 + DISCOUNT * future
            optimizer.zero_grad()
            nn.functional.smooth_l1_loss(values, wanted).backward()
            optimizer.step()
        if now % SYNCHRONY == 0:
            target.load_state_dict(network.state_dict())
    return states[0], actions, states[1], torch.cat(starts)
