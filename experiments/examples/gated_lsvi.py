"""A gate, a network and an `LSVIHead` in a plain PyTorch loop, on CartPole among clutter."""

import sys

import gymnasium
import numpy as np
import torch
from torch import nn

from torchlmdp.envs import Clutter
from torchlmdp.features import Gate, GroupMCP
from torchlmdp.heads import LSVIHead


def main(rounds=60, clutter=50, steps=1000, seed=0):
    torch.manual_seed(seed)
    env = Clutter(gymnasium.make("CartPole-v1"), inputs=clutter, layout=seed)
    width = env.observation_space.shape[0]
    scale, gate = nn.BatchNorm1d(width, affine=False, momentum=None), Gate(nn.Linear(width, 64))
    network = nn.Sequential(scale, gate, nn.LayerNorm(64), nn.SiLU(), nn.Linear(64, 32), nn.Tanh())
    head = LSVIHead(32, 2, discount=0.98, ridge=1.0, trace=0.8)
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3, weight_decay=0.1)
    GroupMCP().attach(optimizer, gate)

    buffer, returns, state = [], [0.0], torch.tensor(env.reset(seed=seed)[0])
    for done in range(rounds):
        network.eval()
        for _ in range(steps):
            explores = torch.rand(()) < 1 / (1 + done) ** 2
            action = int(torch.randint(2, ()) if explores else head(network(state[None])).argmax())
            after, reward, terminated, truncated, _ = env.step(action)
            buffer.append((state, action, reward, torch.tensor(after), terminated))
            state, returns[-1] = buffer[-1][3], returns[-1] + reward
            if terminated or truncated:
                state, returns = torch.tensor(env.reset()[0]), [*returns, 0.0]
        if np.mean(returns[-4:-1] or 0) >= 475:  # Gymnasium calls CartPole solved from here on.
            break
        states, actions, rewards, afters, ends = torch.utils.data.default_collate(buffer)
        scale.train()(states)  # It takes the inputs' mean and spread from the buffer.
        network.eval()

        # The head fits values to the features, and the features then move to suit those values.
        for updates in 100, 100, 100, 0:
            (plan,) = head.fit(network(states), actions, rewards, network(afters), ends, sweeps=3)
            for rows in torch.randint(len(states), (updates, 128)):
                values = head(network(states[rows])).gather(1, actions[rows, None])[:, 0]
                optimizer.zero_grad()
                nn.functional.mse_loss(values, plan.targets[rows].float()).backward()
                optimizer.step()

    kept, true = {*gate.surviving_groups().tolist()}, {*map(int, env.task_inputs)}
    result = np.mean(returns[-4:-1]), len(kept & true), len(kept - true)
    print("Mean return of the last episodes: {:.0f}. Inputs kept: {} true, {} not.".format(*result))
    return result


if __name__ == "__main__":
    main(rounds=2, steps=100) if "--quick" in sys.argv else main()
