"""The plots of a report, which compare groups of runs."""

import io
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchlmdp.runs.comparison import Group, interval
from torchlmdp.runs.figures import plain_text


@plain_text
def report_plots(groups: Sequence[Group]) -> dict[str, bytes]:
    """PNG files by name."""
    by_steps = all(group.settings["steps"] for group in groups)
    curve = ("return_curve_by_steps", "Steps") if by_steps else ("return_curve", "Episodes")
    figures = {
        "final_return.png": _final_returns(groups),
        "return.png": _curves(groups, *curve, "Return of the policy"),
    }
    if any(result["regret_curve"] for group in groups for result in group.results):
        figures["regret.png"] = _curves(groups, "regret_curve", "Episodes", "Total regret")
    files = {}
    for name, figure in figures.items():
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
        files[name] = buffer.getvalue()
    return files


def _curves(groups: Sequence[Group], key: str, unit: str, quantity: str) -> Figure:
    figure, axes = _figure(4 + 0.25 * len(groups), "mean, and 95% interval over seeds", quantity)
    for index, group in enumerate(groups):
        episodes, values = group.curves(key)
        if len(episodes):
            means, halves = np.array([interval(column) for column in values.T]).T
            colour, dashes = f"C{index}", ("-", "-.", ":")[index // 10 % 3]
            label = f"{_short(group.label)} (seeds: {len(values)})"
            axes.plot(episodes, means, marker=".", label=label, color=colour, linestyle=dashes)
            axes.fill_between(
                episodes, means - halves, means + halves, alpha=0.15, lw=0, color=colour
            )
    optima = {group.optimal_return for group in groups}
    if key != "regret_curve" and len(optima) == 1 and None not in optima:
        axes.axhline(optima.pop() or 0, color="black", linestyle="--", lw=1, label="optimal")
    axes.set(xlabel=f"{unit} of learning", ylabel=quantity)
    axes.set_xlim(left=0)
    figure.legend(loc="outside lower left", frameon=False)
    return figure


def _final_returns(groups: Sequence[Group]) -> Figure:
    legend = "each seed (dots), mean with 95% interval, and optimal (black)"
    figure, axes = _figure(1.4 + 0.55 * len(groups), legend, "Final return")
    for row, group in enumerate(groups):
        returns, colour = group.values("return"), f"C{row}"
        mean, half = interval(returns)
        axes.errorbar(mean, row, xerr=half, fmt="s", color=colour, capsize=4)
        axes.plot(returns, [row + 0.22] * len(returns), ".", color=colour, alpha=0.6)
        if group.optimal_return is not None:
            axes.vlines(group.optimal_return, row - 0.35, row + 0.35, color="black", lw=1)
    axes.set_yticks(range(len(groups)), [textwrap.fill(_short(g.label), 36) for g in groups])
    axes.set(xlabel="Return of the final policy", ylim=(len(groups) - 0.5, -0.5))
    return figure


def _figure(height: float, legend: str, quantity: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(8, min(height, 200)), layout="constrained")
    figure.suptitle(f"{quantity}: {legend}")
    axes = figure.subplots()
    axes.grid(alpha=0.25)
    return figure, axes


def _short(label: str) -> str:
    return label if len(label) <= 100 else f"{label[:99]}…"
