"""Vowpal Wabbit's contextual bandits, called from Python on standardised inputs."""

import time

import gymnasium
import numpy as np
import vowpalwabbit

from experiments.tasks.bandits import clicks, earnings, held_out_rounds, training_rounds

# Its default also rescales each input's updates, which costs accuracy on standardised ones.
SQUARE_CB = "--squarecb --adaptive --invariant"


class _Bandit:
    def __init__(self, inputs, actions, options):
        self.centre, self.scale = inputs.mean(0), np.where(inputs.std(0) > 0, inputs.std(0), 1)
        self.actions = [f"|action a{index}" for index in range(actions)]
        # A table this large leaves the weights of inputs times actions few collisions.
        bits = max(18, (200 * inputs.shape[1] * actions).bit_length())
        self.learner = vowpalwabbit.Workspace(f"--cb_explore_adf {options} -q ia -b {bits} --quiet")

    def example(self, row):
        scaled = (row - self.centre) / self.scale
        values = (f"x{index}:{value:.4g}" for index, value in enumerate(scaled))
        return [f"shared |input {' '.join(values)}", *self.actions]

    def play(self, inputs, paid, seed):
        """Its actions, and its time without the writing of the inputs as text, which favours it."""
        random, chosen, seconds = np.random.default_rng(seed), [], 0
        for lines, rewards in zip(map(self.example, inputs), paid.astype(int), strict=True):
            started = time.process_time()
            chances = np.array(self.learner.predict(lines))
            action = random.choice(len(chances), p=chances / chances.sum())
            lines[action + 1] = f"0:{-rewards[action]}:{chances[action]} {self.actions[action]}"
            self.learner.learn(lines)
            seconds += time.process_time() - started
            chosen.append(action)
        return np.array(chosen), 1e6 * seconds / len(inputs)


def square_cb(seed, task, rounds):
    env = gymnasium.make(task, layout=seed)
    (inputs, labels), count = training_rounds(env, rounds, seed), int(env.action_space.n)
    bandit = _Bandit(inputs, count, SQUARE_CB)
    chosen, microseconds = bandit.play(inputs, labels[:, None] == np.arange(count), seed)
    figures = {"mean_reward": np.mean(chosen == labels), "microseconds": microseconds}
    inputs, labels = held_out_rounds(env, seed)
    chosen = [np.argmax(bandit.learner.predict(bandit.example(row))) for row in inputs]
    return {"held_out": np.mean(chosen == labels), **figures}


def service(seed, world, rounds, options):
    inputs, rates, paid = clicks(world, rounds, seed)
    chosen, microseconds = _Bandit(inputs, rates.shape[1], options).play(inputs, paid, seed)
    return earnings(rates, chosen) | {"microseconds": microseconds}
