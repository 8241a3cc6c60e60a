"""What the claims share: a command line, stored measurements, intervals and plots."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from scipy import stats

from experiments.common import ROOT

FIRST_SEED = 9000  # The defaults were developed on lower seeds.


class Estimate(NamedTuple):
    """A value inside its interval."""

    value: float
    low: float
    high: float

    def __str__(self):
        return f"{self.value:.5g} [{self.low:.5g}, {self.high:.5g}]"


def mean_of(values):
    """The mean, with Student's 95% interval."""
    mean = float(np.mean(values))
    half = stats.sem(values) * stats.t.ppf(0.975, len(values) - 1) if len(values) > 1 else 0
    return Estimate(mean, mean - half, mean + half)


def median_of(values):
    """The median, in an interval that spans the values."""
    return Estimate(float(np.median(values)), float(min(values)), float(max(values)))


def exponent(sizes, values):
    """The slope of log value on log size, with its 95% interval."""
    if len(sizes) < 3:
        return "not fitted"
    fit = stats.linregress(np.log(sizes), np.log(values))
    return f"{fit.slope:.2f} ± {fit.stderr * stats.t.ppf(0.975, len(sizes) - 2):.2f}"


def code_version():
    """Changes with any file that a measurement depends on, so that none is read stale."""
    files = sorted([*ROOT.glob("torchlmdp/**/*.py"), *ROOT.glob("experiments/claims/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


class Study:
    """One claim. Each measurement is stored as it ends, so a stopped study goes on from there."""

    def __init__(self, name, description, arguments=None, seeds=5):
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
        parser.add_argument("--fresh", action="store_true", help="ignore stored measurements")
        parser.add_argument("--seeds", type=int, default=seeds)
        parser.add_argument("--out", type=Path, default=ROOT / "outputs" / "claims")
        args = parser.parse_args(arguments)
        torch.set_num_threads(1)
        self.quick = args.quick
        self.seeds = range(FIRST_SEED, FIRST_SEED + (2 if args.quick else args.seeds))
        args.out.mkdir(parents=True, exist_ok=True)
        self._picture = args.out / f"{name}{'_quick' * args.quick}.png"
        self._store = self._picture.with_suffix(f".{code_version()}.jsonl")
        self._store.touch()
        # A last line without its newline was cut short. Later lines replace earlier ones.
        lines = [line for line in self._store.read_text().splitlines() if line.endswith("}]")]
        self._measured = {} if args.fresh else dict(map(json.loads, lines))
        self.results = {}

    def best(self, choices, cost):
        """The choice with the lowest cost. A quick run tries only the first."""
        return choices[0] if self.quick else min(choices, key=cost)

    def measure(self, function, *arguments):
        key = f"{function.__name__}{arguments}"
        if key not in self._measured:
            self._measured[key] = function(*arguments)
            with self._store.open("a") as store:
                store.write("\n" + json.dumps([key, self._measured[key]]))
        return self._measured[key]

    def mean(self, field, function, *arguments):
        """The mean over seeds of one field of `function(*arguments, seed)`."""
        return mean_of([self.measure(function, *arguments, seed)[field] for seed in self.seeds])

    def median(self, field, function, *arguments):
        """Like `mean`, but the median."""
        return median_of([self.measure(function, *arguments, seed)[field] for seed in self.seeds])

    def panels(self, count):
        size = (7, 4.4) if count == 1 else (4.4 * count, 3.7)
        self._figure = Figure(size, layout="constrained")
        return self._figure.subplots(1, count, squeeze=False)[0]

    def plot(self, axes, label, points, **style):
        """Draw and print {x: Estimate}. Returns the line's colour."""
        name = " / ".join(filter(None, [axes.get_title(), axes.get_ylabel(), label]))
        self.results[name] = points
        print(name, *(f"{x:g}: {each}" for x, each in points.items()), sep="\n    ", flush=True)
        x, (value, low, high) = np.array(list(points)), np.array(list(points.values())).T
        bars = value - low, high - value
        style = {"marker": "o", "markersize": 4, "capsize": 3} | style
        return axes.errorbar(x, value, bars, label=label, **style).lines[0].get_color()

    def save(self):
        for axes in self._figure.axes:
            axes.grid(alpha=0.25)
            axes.xaxis.set_minor_formatter(NullFormatter())
            if axes.get_legend_handles_labels()[0]:
                axes.legend(fontsize=8, framealpha=0.6)
        self._figure.savefig(self._picture, dpi=100)
        print(f"Figure: {self._picture}")
        return self.results


def log_axes(axes, title, x, y, ticks, y_scale="log"):
    axes.set(title=title, xlabel=x, ylabel=y, xscale="log", yscale=y_scale)
    axes.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
