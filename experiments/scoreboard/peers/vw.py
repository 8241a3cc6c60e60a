"""Vowpal Wabbit's SquareCB, called from Python on standardised inputs."""

import time

import gymnasium
import numpy as np
import vowpalwabbit

from experiments.tasks.bandits import held_out_rounds, training_rounds


def square_cb(seed, task, rounds):
    """The time leaves out the writing of the inputs as text, which favours the peer."""
    env, random = gymnasium.make(task, layout=seed), np.random.default_rng(seed)
    inputs, labels = training_rounds(env, rounds, seed)
    centre, scale = inputs.mean(0), np.where(inputs.std(0) > 0, inputs.std(0), 1)
    actions = [f"|action a{index}" for index in range(env.action_space.n)]
    # A table this large leaves the weights of inputs times actions few collisions.
    bits = max(18, (200 * inputs.shape[1] * len(actions)).bit_length())
    # Its default also rescales each input's updates, which costs accuracy on standardised ones.
    options = f"--cb_explore_adf --squarecb -q ia -b {bits} --adaptive --invariant --quiet"
    learner = vowpalwabbit.Workspace(options)

    def example(row):
        values = (f"x{index}:{value:.4g}" for index, value in enumerate((row - centre) / scale))
        return [f"shared |input {' '.join(values)}", *actions]

    earned = seconds = 0
    for lines, label in zip(map(example, inputs), labels, strict=True):
        started = time.process_time()
        probabilities = np.array(learner.predict(lines))
        action = random.choice(len(actions), p=probabilities / probabilities.sum())
        reward = int(action == label)
        lines[action + 1] = f"0:{-reward}:{probabilities[action]} {actions[action]}"
        learner.learn(lines)
        seconds += time.process_time() - started
        earned += reward
    inputs, labels = held_out_rounds(env, seed)
    chosen = [np.argmax(learner.predict(example(row))) for row in inputs]
    return {
        "held_out": np.mean(chosen == labels),
        "mean_reward": earned / rounds,
        "microseconds": 1e6 * seconds / rounds,
    }
