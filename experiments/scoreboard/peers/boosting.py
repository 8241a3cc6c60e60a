"""scikit-learn's gradient boosting, with a model of the reward for each action."""

import time

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

from experiments.tasks.logs import banded_log, banded_share, input_columns


def banded(seed, rows):
    """Early stopping does better here than the defaults of either of its boosted regressors."""
    frame, started = banded_log(rows, seed), time.process_time()
    models = [
        HistGradientBoostingRegressor(early_stopping=True, random_state=seed).fit(
            part[input_columns(frame)], part["reward"]
        )
        for _, part in frame.groupby("action")
    ]
    seconds = time.process_time() - started

    def act(inputs):
        return np.argmax([model.predict(inputs) for model in models], 0)

    return {"share": banded_share(act, seed), "seconds": seconds}
