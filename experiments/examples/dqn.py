"""A single-file DQN in plain PyTorch, with an elliptical bonus and a gate on its inputs.

MountainCar pays −1 until the goal, so ε-greedy rarely finds it. Eight noise inputs are added, for
the gate to close. The lines that use torchlmdp are marked ←.
"""

import argparse
import copy

import gymnasium
import numpy as np
import torch
from torch import nn

from torchlmdp.features import Fourier, Gate, GroupMCP
from torchlmdp.heads import EllipticalBonus

NOISE, DISCOUNT, BATCH = 8, 0.98, 128


def main(steps=40_000, seed=0):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    env = gymnasium.make("MountainCar-v0")
    env = gymnasium.wrappers.RescaleObservation(env, np.float32(-3), np.float32(3))
    layers = nn.Linear(2 + NOISE, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    network = nn.Sequential(Gate(layers[0]), *layers[1:])  # ←
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
    features = Fourier(env.observation_space, 64, seed=seed)  # ←
    bonus = EllipticalBonus(features.width)  # ←

    def noisy(observation):
        return torch.cat([torch.tensor(observation), torch.randn(NOISE)])

    states, successors = torch.empty(2, steps, 2 + NOISE)
    actions, (rewards, going) = torch.empty(steps, dtype=torch.long), torch.empty(2, steps)
    state, returns = noisy(env.reset(seed=seed)[0]), [0.0]
    for step in range(steps):
        explore = rng.random() < max(0.02, 1 - 20 * step / steps)
        action = int(rng.integers(3) if explore else network(state).argmax())
        observation, reward, terminated, truncated, _ = env.step(action)
        states[step], successors[step], actions[step] = state, noisy(observation), action
        rewards[step], going[step] = reward, not terminated
        state, returns[-1] = successors[step], returns[-1] + reward
        if terminated or truncated:
            state, returns = noisy(env.reset()[0]), [*returns, 0.0]

        if step % 4 == 3:
            bonus.update(features(successors[step - 3 : step + 1, :2]))  # ←
            rows = torch.randint(step + 1, (BATCH,))
            with torch.no_grad():
                # Taken at replay, so that an old transition's bonus is never stale.
                novelty = bonus(features(successors[rows, :2]))  # ←
                future = DISCOUNT * going[rows] * target(successors[rows]).amax(1)
            values = network(states[rows]).gather(1, actions[rows, None])[:, 0]
            optimizer.zero_grad()
            nn.functional.smooth_l1_loss(values, rewards[rows] + 5 * novelty + future).backward()
            optimizer.step()
        if step == steps // 2:  # Any sooner, and no input would have shown its use yet.
            GroupMCP(0.05).attach(optimizer, network[0], bound=4)  # ←
        if step % 200 == 0:
            target.load_state_dict(network.state_dict())

    result = np.mean(returns[-11:-1]), network[0].surviving_groups().tolist()  # ←
    print("Mean return of the last episodes: {:.0f}. Open inputs: {}".format(*result))
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    main(400) if parser.parse_args().quick else main()
