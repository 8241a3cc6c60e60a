"""Figures, drawn without pyplot, so that they need no screen and change no global state."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torchlmdp.evaluation.codes import CodeSample
from torchlmdp.runs.comparison import Group, interval


def codes_figure(sample: CodeSample) -> np.ndarray:
    """[height, width, 3] uint8: each observation's code as a row, grouped by its true state."""
    assert sample.states is not None
    states, order = sample.states.sort(stable=True)
    names, counts = states.unique_consecutive(return_counts=True)
    edges = counts.cumsum(0) - 0.5
    # TensorBoard shows images about 330 pixels wide, so the figure is small and its type large.
    figure = Figure(figsize=(4, 3.6), dpi=150, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(sample.codes[order].numpy(), aspect="auto", interpolation="nearest")
    for edge in edges[:-1].tolist():
        axes.axhline(edge, color="white", linewidth=2)
    axes.set_yticks((edges - counts / 2).tolist(), names.tolist())
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    axes.set(xlabel="Learned feature", ylabel="True state (a row per observation)")
    figure.suptitle(f"Step {sample.step}: each state should have\na pattern of its own")
    figure.colorbar(image, label="Feature's value")
    return _pixels(figure)


@rc_context({"text.parse_math": False})
def gates_figure(sizes: Mapping[str, float]) -> np.ndarray:
    """Each input's gate, with the names of the largest."""
    figure = Figure(figsize=(4, 3.6), dpi=150, layout="constrained")
    axes, names, values = figure.subplots(), list(sizes), np.array(list(sizes.values()))
    axes.vlines(np.arange(len(values)), 0, values)
    for place in np.argsort(-values)[: min(12, np.count_nonzero(values))]:
        axes.annotate(names[place][:20], (place, values[place]), rotation=90, va="bottom", size=8)
    axes.set(xlabel="Input", ylabel="Size of its gate (0 is closed)", ymargin=0.2)
    axes.set_ylim(bottom=0)
    figure.suptitle(f"The penalty kept {np.count_nonzero(values):,} of {len(values):,} inputs")
    return _pixels(figure)


def summary_figure(result: Mapping[str, Any], coverage: Sequence[float]) -> np.ndarray:
    """The curves whose extremes matter, which TensorBoard's charts hide as outliers."""
    figure = Figure(figsize=(4, 4.6 if coverage else 3), dpi=150, layout="constrained")
    returns, *rest = figure.subplots(1 + bool(coverage), squeeze=False)[:, 0]
    returns.plot(*zip(*result["return_curve"], strict=True), marker=".", label="policy")
    for name, dashes in ("optimal", "--"), ("uniform", ":"):
        if (level := result[f"{name}_return"]) is not None:
            returns.axhline(level, color="black", linestyle=dashes, lw=1, label=name)
    returns.set(xlabel="Episodes", ylabel="Return", title=f"Final return: {result['return']:.4g}")
    returns.legend()
    if result["episodes"] > 32 * result["return_curve"][0][0] > 0:
        returns.set_xscale("log")
    for axes in rest:
        axes.bar(range(len(coverage)), coverage)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        axes.set(xlabel="Step", ylabel="Rarest state's coverage")
        axes.set_title(f"Lowest coverage: {min(coverage):.2g} (0 is a miss)")
    return _pixels(figure)


def _pixels(figure: Figure) -> np.ndarray:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


@rc_context({"text.parse_math": False})  # A dollar sign in a user's name is not mathematics.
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
