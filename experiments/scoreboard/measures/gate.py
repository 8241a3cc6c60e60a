"""A plain PPO on CartPole among noise inputs, with a gate and a penalty that has no settings."""

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from torchlmdp.features import Gate, GroupMCP

COPIES, LENGTH, EPOCHS, MINIBATCHES = 16, 64, 4, 4
DISCOUNT, TRACE, CLIP, REWARD_SCALE = 0.99, 0.95, 0.2, 0.1
SPREADS = torch.tensor([1, 0.6, 0.08, 0.7])  # Of CartPole's own four inputs.


def cartpole(seed, steps, noise):
    """The return with and without the gate, and how many inputs of each kind it leaves open."""
    gate = Gate(nn.Identity(), inputs=len(SPREADS) + noise)
    gated, plain = (_ppo(front, seed, steps, noise) for front in (gate, nn.Identity()))
    true = gate.surviving_groups() < len(SPREADS)
    kept = {"true_kept": int(true.sum()), "clutter_kept": int((~true).sum())}
    return {"return": gated, "without_gate": plain, **kept}


def _ppo(front, seed, steps, noise):
    """The mean return of the last 20 episodes of training, with `front` before both networks."""
    torch.manual_seed(seed)
    actor, critic = (_network(len(SPREADS) + noise, outputs) for outputs in (2, 1))
    actor[-1].weight.data /= 100
    parameters = [*nn.ModuleList([front, actor, critic]).parameters()]
    optimizer = torch.optim.Adam(parameters, lr=1e-3, eps=1e-5)
    if isinstance(front, Gate):
        GroupMCP().attach(optimizer, front, following=nn.ModuleList([actor[0], critic[0]]))

    def model(observations):
        inputs = front(observations)
        return Categorical(logits=actor(inputs), validate_args=False), critic(inputs)[:, 0]

    returns = []
    rollouts = _rollouts(model, seed, noise, returns)
    for _ in range(steps // (COPIES * LENGTH)):
        observations, actions, former, advantages, targets = next(rollouts)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(actions)).chunk(MINIBATCHES):
                policy, values = model(observations[rows])
                ratios = (policy.log_prob(actions[rows]) - former[rows]).exp()
                gains = (advantages[rows] - advantages[rows].mean()) / advantages[rows].std()
                gain = torch.minimum(ratios * gains, ratios.clamp(1 - CLIP, 1 + CLIP) * gains)
                optimizer.zero_grad()
                ((values - targets[rows]).square() / 2 - gain).mean().backward()
                nn.utils.clip_grad_norm_(parameters, 0.5)
                optimizer.step()
    return np.mean(returns[-20:])


def _network(inputs, outputs):
    hidden = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


@torch.no_grad()
def _rollouts(model, seed, noise, returns):
    """Yield batches with their GAE advantages, and add each finished episode to `returns`."""

    def observe(states):
        return torch.cat([torch.tensor(states) / SPREADS, torch.randn(COPIES, noise)], 1)

    env = gymnasium.make_vec("CartPole-v1", COPIES, vectorization_mode="vector_entry_point")
    seen = observe(env.reset(seed=seed)[0])
    totals, ended = np.zeros(COPIES), torch.zeros(COPIES, dtype=torch.bool)
    while True:
        played = []
        for _ in range(LENGTH):
            policy, value = model(seen)
            action, real = policy.sample(), ~ended  # The step after an episode's end only resets.
            states, reward, terminated, truncated, _ = env.step(action.numpy())
            ended, paid = torch.tensor(terminated | truncated), torch.tensor(reward).float()
            played.append((seen, action, policy.log_prob(action), value, paid, ended, real))
            seen, totals = observe(states), totals + reward
            returns.extend(totals[ended.numpy()])
            totals[ended.numpy()] = 0
        *taken, values, rewards, ends, real = map(torch.stack, zip(*played, strict=True))
        targets, future = torch.empty_like(values), model(seen)[1]
        for t in reversed(range(LENGTH)):
            targets[t] = REWARD_SCALE * rewards[t] + DISCOUNT * ~ends[t] * future
            future = torch.lerp(values[t], targets[t], TRACE)
        yield [column[real] for column in (*taken, targets - values, targets)]
