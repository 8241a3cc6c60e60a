"""The words that a run prints when it starts and ends."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

OPTIMUM_TOLERANCE = 0.05
_MOST_LINES = 12
_MOST_NAMES = 10


def printable(text: str) -> str:
    """Text from a user, with line breaks and terminal escapes spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def selected_lines(selected: Mapping[str, Sequence[str]], most: int | None = None) -> list[str]:
    lines = []
    for step, names in selected.items():
        shown = names[:most]
        rest = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
        lines.append(f"step {step}: {', '.join(shown) or 'none'}{rest}")
    return lines


def kept_lines(result: Mapping[str, Any]) -> list[str]:
    return [f"{name}: {why}" for name, why in result.get("kept_inputs", {}).items()]


def return_text(value: float, optimal: float | None) -> str:
    return f"{value:.4g}" + ("" if optimal is None else f" (optimal {optimal:.4g})")


def _optimum_lines(result: Mapping[str, Any]) -> list[str]:
    if result["optimal_return"] is None or "episodes_to_optimum" not in result:
        return []
    episodes = result["episodes_to_optimum"]
    when = "not reached" if episodes is None else f"reached by episode {episodes:,}"
    return [f"Optimum     {when}, to within {OPTIMUM_TOLERANCE:.0%}"]


def result_lines(result: Mapping[str, Any]) -> list[str]:
    checks = result.get("check_episodes")
    return [
        f"Return      {return_text(result['return'], result['optimal_return'])}",
        *_optimum_lines(result),
        f"Episodes    {result['episodes']:,} for learning, "
        f"{result['eval_episodes']:,} for evaluation"
        + (f" ({checks} of them to check the environment)" if checks else ""),
        f"Steps       {result['steps']:,} for learning",
        f"Time        {result['seconds']:.1f} s",
        *(f"Warning     {warning}" for warning in result["warnings"]),
    ]


def closing_summary(result: dict[str, Any], folder: Path) -> str:
    kept, lines = kept_lines(result), []
    for title, entries in (
        ("Selected features", selected_lines(result["selected_features"], _MOST_NAMES)),
        (f"Kept inputs: {len(kept):,}", kept),
        ("Choices", result.get("choices", [])),
        ("Learned rules", result["rules"]),
    ):
        if entries:
            lines += [title, *(f"  {printable(entry)}" for entry in entries[:_MOST_LINES])]
        if len(entries) > _MOST_LINES:
            lines.append(f"  and {len(entries) - _MOST_LINES} more lines, in result.json")
    lines += [*result_lines(result), f"Run folder  {folder}", dashboard_lines(folder)]
    return "\n".join(lines)


def dashboard_lines(folder: Path) -> str:
    word = shell_word(str(folder))
    return (
        f"Dashboard   python -m torchlmdp.dashboard {word}\n"
        f"            or, smoothed and with its extremes hidden: tensorboard --logdir {word}"
    )


def resume_command(folder: Path) -> str:
    return f"python -m torchlmdp.train {shell_word(f'resume={folder}')}"


def shell_word(text: str) -> str:
    """`text` as one word for the user's shell. To cmd.exe, a single quote is just a character."""
    return f'"{text}"' if sys.platform == "win32" else shlex.quote(text)
