"""One-step logs as DataFrames, with the columns `action`, `reward` and `propensity`."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd

ROLES = ["action", "reward", "propensity"]


def input_columns(frame):
    return [name for name in frame if name not in ROLES]


def banded_inputs(rows, random, noise_columns=10):
    names = ["band", "left", "right", *(f"noise_{index}" for index in range(noise_columns))]
    return pd.DataFrame(random.uniform(-1, 1, (rows, len(names))), columns=names)


def banded_means(inputs):
    """[n, 3]: action 0 pays nothing, 1 pays inside a band of a column, and 2 pays a product."""
    in_band = np.where(inputs["band"].abs() < 0.4, 0.5, -0.5)
    return np.stack([np.zeros(len(inputs)), in_band, 2 * inputs["left"] * inputs["right"]], 1)


def banded_log(rows=6000, seed=0, noise_columns=10):
    """Uniform actions, and rewards with Gaussian noise of deviation 0.5."""
    random = np.random.default_rng(seed)
    inputs, actions = banded_inputs(rows, random, noise_columns), random.integers(3, size=rows)
    rewards = random.normal(banded_means(inputs)[np.arange(rows), actions], 0.5)
    return inputs.assign(action=actions, reward=rewards, propensity=1 / 3)


def banded_share(act, seed=0, noise_columns=10):
    """The share of the best value that `act(DataFrame) → actions` earns on 20,000 new rows."""
    inputs = banded_inputs(20_000, np.random.default_rng([seed, 1]), noise_columns)
    means = banded_means(inputs)
    return means[np.arange(len(means)), act(inputs)].mean() / means.max(1).mean()


def open_bandit(campaign, logging_policy):
    """The 10,000 rows of ZOZO's Open Bandit Dataset that the `obp` package ships.

    `campaign` is all, men or women. `logging_policy` is random, or bts for Thompson sampling.
    The inputs are the item's position on the page and four categories of the user.
    """
    package = Path(find_spec("obp").submodule_search_locations[0])
    frame = pd.read_csv(package / "dataset/obd" / logging_policy / campaign / f"{campaign}.csv")
    inputs = frame.filter(regex="^position$|^user_feature_").astype("category")
    return inputs.assign(
        action=frame["item_id"], reward=frame["click"], propensity=frame["propensity_score"]
    )
