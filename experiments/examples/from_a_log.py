"""From a DataFrame of maintenance records to a policy, its value, and a file to ship."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from torchlmdp.algorithms import LoggedData, fit_offline

WEEKS, WEAR = 12, np.array(["new", "used", "worn", "failing"])
OUTPUT = np.array([1.0, 0.9, 0.5, -1.0])


def records(machines, decide, seed):
    """A row for each machine and week. Only the wear matters: the 20 sensors are noise."""
    random, weeks = np.random.default_rng(seed), []
    wear = np.zeros(machines, int)
    for week in range(WEEKS):
        rows = pd.DataFrame(random.normal(size=(machines, 20))).add_prefix("sensor")
        rows = rows.assign(machine=range(machines), week=week, wear=WEAR[wear])
        rows["job"] = decide(rows, random)
        serviced = (rows.job == "service").to_numpy()
        rows["profit"] = np.where(serviced, -0.5, OUTPUT[wear]) + random.normal(0, 0.1, machines)
        wear = np.where(serviced, 0, np.minimum(wear + (random.random(machines) < 0.4), 3))
        weeks.append(rows)
    return pd.concat(weeks, ignore_index=True)


def by_habit(rows, random):
    return random.choice(["run", "service"], len(rows), p=[0.75, 0.25])


def main(machines=2000):
    frame = records(machines, by_habit, seed=0)  # Yours would come from pandas.read_csv.
    known = ["wear", *frame.filter(like="sensor")]  # What was known before each job was chosen.
    data = LoggedData.from_frame(frame, "machine", "job", "profit", step="week", observations=known)
    fit = fit_offline(data)
    print(f"The policy reads {fit.selected[0]}, and should earn {fit.estimate}")

    trial = records(5000, lambda rows, _: fit.policy.act(rows, rows.week), seed=1)
    earned = trial.groupby("machine").profit.sum().mean()
    print(f"On new machines it earns {earned:.4g}")

    # The exported module reads a tensor, with the columns and labels of policy.spec.
    inputs = fit.policy.spec.observation.batch(trial[:4]), torch.tensor(trial.week[:4].tolist())
    batch = {0: torch.export.Dim("batch", max=2**31)}
    program = torch.export.export(fit.policy.export(), inputs, dynamic_shapes=(batch, batch))
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(program, Path(folder) / "policy.pt2")
        values = torch.export.load(Path(folder) / "policy.pt2").module()(*inputs)
    print("The exported program chooses", [fit.policy.spec.labels[a] for a in values.argmax(1)])
    return fit.estimate, earned


if __name__ == "__main__":
    main()
