"""d3rlpy's discrete CQL and fitted Q evaluation on ./log.npz. It runs in d3rlpy's environment.

Its defaults suit millions of updates: CQL's target network would change only twice in these. So
the targets follow faster, and the learning rates are higher.
"""

import json
import sys
import time
from pathlib import Path

import d3rlpy
import numpy as np
import torch


def main(updates):
    torch.set_num_threads(1)
    d3rlpy.seed(0)
    log = dict(np.load("log.npz"))
    starts, episodes = np.flatnonzero(log["steps"] == 0), []
    for first, end in zip(starts, [*starts[1:], len(log["steps"])], strict=True):
        columns = [log[name][first:end] for name in ("observations", "actions", "rewards")]
        seen, actions, rewards = columns[0], columns[1][:, None], columns[2][:, None]
        ended = bool(log["terminated"][end - 1])
        episodes.append(d3rlpy.dataset.Episode(seen, actions, rewards.astype(np.float32), ended))
    data = d3rlpy.dataset.create_infinite_replay_buffer(episodes)
    seen = log["observations"]
    scaler = d3rlpy.preprocessing.StandardObservationScaler(seen.mean(0), seen.std(0))
    shared = {"observation_scaler": scaler, "learning_rate": 3e-4, "target_update_interval": 40}
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}

    started = time.process_time()
    learner = d3rlpy.algos.DiscreteCQLConfig(**shared).create()
    learner.fit(data, updates, updates, **quiet)
    fitted = time.process_time()
    judge = d3rlpy.ope.DiscreteFQE(learner, d3rlpy.ope.FQEConfig(**shared))
    judge.fit(data, updates, updates, **quiet)
    value = judge.predict_value(seen[starts], learner.predict(seen[starts])).mean()
    times = {"fitting": fitted - started, "judging": time.process_time() - fitted}
    learner.save_policy("policy.pt")
    Path("result.json").write_text(json.dumps({"value": float(value)} | times))


if __name__ == "__main__":
    main(int(sys.argv[1]))
