"""A table and plots of runs. Runs that differ only in their seed make one row."""

import argparse
import csv
import io
import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from torchlmdp import files
from torchlmdp.cli.refusals import plain_refusals
from torchlmdp.errors import require
from torchlmdp.runs.comparison import Group, find_runs, group_runs, interval
from torchlmdp.runs.report_plots import report_plots
from torchlmdp.runs.summary import printable, resume_command

_FORMATS = {
    "settings": "",
    "seeds": "d",
    "unfinished": "d",
    "return": ".4g",
    "interval_95": ".2g",
    "worst": ".4g",
    "optimal": ".4g",
    "episodes": ",.0f",
    "seconds": ".1f",
    "steps": ",.0f",
    "warned": "d",
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m torchlmdp.report", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="runs or sweeps")
    parser.add_argument("--out", type=Path, help="where the files go (the first DIR's report/)")
    given = parser.parse_intermixed_args(arguments)
    with plain_refusals():
        # A shell pattern such as outputs/* also matches other files.
        folders = [path for path in given.folders if not path.is_file()] or given.folders
        groups = group_runs(find_runs(folders))
        finished = [group for group in groups if group.results]
        notes = [note for group in groups for note in _notes(group)]
        require(finished, " ".join(["No run there has finished.", *notes[:1]]))
        rows = [_row(group) for group in groups]
        out = given.out or folders[0] / "report"
        out.mkdir(parents=True, exist_ok=True)
        outputs = {"table.csv": _csv(rows), **report_plots(finished)}
        for name, content in outputs.items():
            files.write(out / name, content)
        notes += [line for group in finished for line in _warnings(group)]
        print(_table(rows), "", *notes, f"Wrote {', '.join(outputs)} in {out}", sep="\n")


def _row(group: Group) -> dict[str, Any]:
    row = {"settings": group.label, "seeds": len(group.seeds), "unfinished": len(group.unfinished)}
    if not group.results:
        return row
    mean, half = interval(group.values("return"))
    return row | {
        "return": mean,
        "interval_95": None if math.isnan(half) else half,
        "worst": min(group.values("return")),
        "optimal": group.optimal_return,
        "episodes": fmean(group.values("episodes")),
        "seconds": fmean(group.values("seconds")),
        "steps": fmean(group.values("steps")),
        "warned": sum(map(bool, group.values("warnings"))),
    }


def _notes(group: Group) -> list[str]:
    return [
        *(f"Not finished, so left out. To go on: {resume_command(r)}" for r in group.unfinished),
        *(f"Left out, since it repeats another run's seed: {run}" for run in group.repeats),
    ]


def _warnings(group: Group) -> list[str]:
    """Each distinct warning of the group's runs, with the seeds that gave it."""
    seeds = defaultdict(list)
    for seed, warnings in zip(group.seeds, group.values("warnings"), strict=True):
        for warning in warnings:
            seeds[warning].append(str(seed))
    return [
        f"Warning for {group.label} seed={','.join(warned)}: {printable(warning)}"
        for warning, warned in seeds.items()
    ]


def _table(rows: list[dict[str, Any]]) -> str:
    columns = []
    for key, style in _FORMATS.items():
        if key not in ("unfinished", "warned") or any(row.get(key) for row in rows):
            cells = ["-" if row.get(key) is None else format(row[key], style) for row in rows]
            cells.insert(0, "± (95%)" if key == "interval_95" else key)
            width = max(map(len, cells))
            columns.append([cell.rjust(width) if style else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(line) for line in zip(*columns, strict=True))


def _csv(rows: list[dict[str, Any]]) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), _FORMATS)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


if __name__ == "__main__":
    main()
