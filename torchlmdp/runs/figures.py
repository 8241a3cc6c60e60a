"""A run's images, drawn without pyplot, so that they need no screen and change no global state.

TensorBoard shows an image about 330 pixels wide, so the figures are small and their type large.
"""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from torchlmdp.algorithms.explorer import Sketch
from torchlmdp.evaluation.inspection import CodeSample
from torchlmdp.runs.summary import printable

_LEVELS = (
    ("optimal_return", "optimal", "--"),
    ("reward_threshold", "solved", "-."),
    ("uniform_return", "uniform", ":"),
)
_MOST_LABELS = 12
_LONGEST_NAME = 18
plain_text = rc_context({"text.parse_math": False})  # A dollar sign in a name is not mathematics.


def codes_figure(sample: CodeSample) -> np.ndarray:
    """[height, width, 3] uint8: each observation's code as a row, in the sample's groups."""
    groups, order = sample.groups.sort(stable=True)
    names, counts = groups.unique_consecutive(return_counts=True)
    edges = counts.cumsum(0) - 0.5
    figure = _figure(3.6)
    axes = figure.subplots()
    codes = sample.codes[order].double().numpy()
    image = axes.imshow(codes, aspect="auto", interpolation="nearest")
    if len(names) <= _MOST_LABELS:
        for edge in edges[:-1].tolist():
            axes.axhline(edge, color="white", linewidth=2)
    largest = counts.argsort(descending=True, stable=True)[:_MOST_LABELS]
    axes.set_yticks((edges - counts / 2)[largest].tolist(), names[largest].tolist())
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if sample.step is None:
        rows, title = "Policy's action", "All steps: the features should\ntell the actions apart"
    else:
        rows = "True state"
        title = f"Step {sample.step}: each state should have\na pattern of its own"
    axes.set(xlabel="Learned feature", ylabel=f"{rows} (a row per observation)")
    figure.suptitle(title)
    figure.colorbar(image, label="Feature's value")
    return _pixels(figure)


@plain_text
def cover_figure(sketch: Sketch, steps: int) -> np.ndarray:
    """The emulator's anchors, by what covers have made of them, under the latest paths."""
    figure = _figure(3.8)
    axes = figure.subplots()
    for label, colour, shown in (
        ("anchor", "silver", ~sketch.covered),
        ("covered", "lightskyblue", sketch.covered),
        ("next goal", "crimson", sketch.goals),
    ):
        axes.scatter(
            sketch.anchors[shown, 0], sketch.anchors[shown, 1], s=5, c=colour, lw=0, label=label
        )
    for index, path in enumerate(sketch.paths):
        axes.plot(*path.T, c="navy", lw=0.5, label=None if index else "path")
    axes.set(xlabel=_shortened(sketch.names[0]), ylabel=_shortened(sketch.names[1]))
    axes.set(title=f"The cover after {steps:,} steps", xticks=[], yticks=[])
    options: Any = {"columnspacing": 0.6, "handlelength": 1, "handletextpad": 0.3, "markerscale": 3}
    figure.legend(loc="outside lower center", ncols=4, frameon=False, **options)
    return _pixels(figure)


@plain_text
def episode_figure(series: Sequence[tuple[str, Tensor]]) -> np.ndarray:
    """Each series over the steps of an episode, in a strip of its own."""
    figure = _figure(0.9 + 0.65 * len(series))
    strips = figure.subplots(len(series), sharex=True)
    for axes, (name, values) in zip(strips, series, strict=True):
        axes.plot(values.double().numpy(), lw=1, marker="." * (len(values) < 50))
        axes.set_title(_shortened(name), loc="left", size="medium", pad=2)
        axes.yaxis.set_major_locator(MaxNLocator(2))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_xlabel("Step")
    figure.suptitle(f"One episode, with a return of {series[-1][1].sum():.4g}")
    return _pixels(figure)


@plain_text
def gates_figure(sizes: Mapping[str, float]) -> np.ndarray:
    """A named bar for each of the largest open gates."""
    kept = sorted(filter(sizes.get, sizes), key=lambda name: -sizes[name])
    shown = kept[:_MOST_LABELS]
    figure = _figure(1.5 + 0.25 * len(shown))
    axes = figure.subplots()
    axes.barh(range(len(shown)), [sizes[name] for name in shown])
    axes.set_yticks(range(len(shown)), [_shortened(name) for name in shown], fontsize=12)
    axes.invert_yaxis()
    axes.set(xlabel="Size of the gate", xlim=(0, None))
    rest = f"\nThe {len(shown)} largest" if len(kept) > len(shown) else ""
    figure.suptitle(f"The penalty kept {len(kept):,} of {len(sizes):,} inputs{rest}")
    return _pixels(figure)


@plain_text
def summary_figure(
    result: Mapping[str, Any], coverage: Sequence[float], by_steps: bool = False
) -> np.ndarray:
    """The return beside the levels that give it meaning, the coverage, and the warnings."""
    warnings = [
        line
        for warning in result["warnings"]
        for line in textwrap.wrap(f"Warning: {printable(warning)}", 48, max_lines=6)
    ]
    figure = _figure((5 if coverage else 3.4) + 0.17 * len(warnings))
    returns, *rest = figure.subplots(1 + bool(coverage), squeeze=False)[:, 0]
    curve = result["return_curve_by_steps" if by_steps else "return_curve"]
    returns.plot(*zip(*curve, strict=True), marker=".", label="policy")
    for key, name, dashes in _LEVELS:
        if result[key] is not None:
            returns.axhline(result[key], color="black", linestyle=dashes, lw=1, label=name)
    title = f"Final return: {result['return']:.4g}"
    if (reached := result["episodes_to_optimum"]) is not None:
        title += f"\nAt the optimum by episode {reached:,}"
    returns.set(xlabel="Steps" if by_steps else "Episodes", ylabel="Return", title=title)
    returns.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    if curve[-1][0] > 32 * curve[0][0] > 0:
        returns.set_xscale("log")
        returns.xaxis.set_major_formatter("{x:,.0f}")  # Powers of ten would load a TeX parser.
    figure.legend(
        loc="outside upper center", ncols=4, frameon=False, columnspacing=0.6, handlelength=1
    )
    figure.supxlabel("\n".join(warnings), x=0.02, ha="left", size="medium", color="firebrick")
    for axes in rest:
        axes.bar(range(len(coverage)), coverage)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        axes.set(xlabel="Step", ylabel="Rarest state's coverage")
        axes.set_title(f"Lowest coverage: {min(coverage):.2g} (0 is a miss)")
    return _pixels(figure)


def _figure(height: float) -> Figure:
    return Figure(figsize=(4, height), dpi=150, layout="constrained")


def _shortened(name: str) -> str:
    """Both ends of a name, since those of one array differ only in their index."""
    name, half = printable(name), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def _pixels(figure: Figure) -> np.ndarray:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]
