"""Measure rows of the scoreboard. Stop it at any time: the same command goes on from there."""

import argparse
import signal
import sys
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from experiments.common import DEVELOPMENT_SEEDS, FIRST_SEED, ROOT
from experiments.scoreboard import tables
from experiments.scoreboard.rows import GROUPS
from experiments.scoreboard.runner import Run, execute, installed
from experiments.scoreboard.store import FIGURES, OURS, Store, check_of, code_version, provenance

PAGES = ROOT / "docs/results.md", ROOT / "docs/architecture.md"
ROWS = {row.name: row for rows in GROUPS.values() for row in rows}


def parse(words):
    parser = argparse.ArgumentParser("python -m experiments.scoreboard", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="ROW or GROUP", help="by default, all")
    add("--list", action="store_true", help="show the rows, and measure nothing")
    add("--write", action="store_true", help="write the manual's tables, and measure nothing")
    add("--jobs", type=int, default=1, help="processes at once")
    add("--seeds", type=int, nargs="+", help=f"instead of a row's, which count from {FIRST_SEED}")
    add("--tiny", action="store_true", help="one short run of each, which is not stored")
    add("--fresh", action="store_true", help="measure what is already stored, too")
    add("--beside", type=Path, metavar="PATH", help="also run the package of this checkout")
    add("--peers", action="store_true", help="measure the rows' peers, instead of the rows")
    add("--python", default=sys.executable, help="the interpreter that runs the peers")
    add("--store", type=Path, default=FIGURES, metavar="FILE", help="where figures are kept")
    options = parser.parse_args(words)
    if unknown := [name for name in options.names if name not in {*ROWS, *GROUPS}]:
        parser.error(f"no row or group is named {', '.join(unknown)}. See --list.")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1.")
    if options.beside and not (options.beside / "torchlmdp/__init__.py").exists():
        parser.error(f"{options.beside} is not a checkout of torchlmdp.")
    return options


def chosen_rows(names):
    groups = (GROUPS[name] if name in GROUPS else [ROWS[name]] for name in names or GROUPS)
    return list({row.name: row for group in groups for row in group}.values())


def seeds_of(row, options):
    return options.seeds or range(FIRST_SEED, FIRST_SEED + (1 if options.tiny else row.seeds))


def can_run(row, job, packages):
    if missing := [name for name in job.needs if name not in packages]:
        print(f"Skipping {row.name}, which needs {' and '.join(missing)}.")
    return not missing


def our_runs(rows, options):
    packages, version = installed(sys.executable), code_version()
    for row in rows:
        for seed in seeds_of(row, options) if can_run(row, row.job, packages) else []:
            yield Run(row, OURS, row.job, seed, version)
            if options.beside:
                checkout = str(options.beside.resolve())
                yield Run(row, checkout, row.job, seed, "", checkout=checkout)


def peer_runs(rows, options, store, checks):
    """The peers' seeds or, with `checks`, the check of each peer that has yet to pass."""
    packages = installed(options.python)
    for row in rows:
        for peer in row.peers:
            if not can_run(row, peer.job, packages):
                continue
            version, seeds = packages[peer.job.needs[0]], seeds_of(row, options)
            if not checks:
                for seed in seeds:
                    yield Run(row, peer.name, peer.job, seed, version, options.python)
            elif peer.check and not tables.solves(peer, store.records(row, peer.name, peer.job)):
                yield Run(row, check_of(peer), peer.check, seeds[0], version, options.python)


def measure(runs, options, store):
    """Seed by seed and the cheapest first, so that a stopped run has something for most rows.

    Returns the number of runs that failed.
    """
    again = options.fresh or options.tiny or options.beside
    runs = [run for run in runs if again or not store.has(run)]
    runs.sort(key=lambda run: (run.seed, run.row.seconds))
    origin, failures, times = provenance(), 0, defaultdict(dict)
    with closing(execute(runs, options.jobs, options.tiny)) as outcomes:
        for count, (run, figures, output) in enumerate(outcomes, 1):
            title = f"[{count}/{len(runs)}] {run.row.name}, {run.subject}, seed {run.seed}"
            if figures is None:
                failures += 1
                print(f"{title} failed:\n{output}", flush=True)
                continue
            shown = ", ".join(f"{key} {tables.number(value)}" for key, value in figures.items())
            print(f"{title}: {shown}", flush=True)
            if not (options.tiny or run.checkout) and run.seed not in DEVELOPMENT_SEEDS:
                store.add(run, figures, origin)
            pair = times[run.row.name, run.seed]
            pair[run.checkout] = figures["seconds"]
            if options.beside and len(pair) == 2:
                ratio = pair[str(options.beside.resolve())] / pair[None]
                print(f"  This checkout is {ratio:.2f} times as fast.", flush=True)
    return failures


def show_rows(rows):
    headings = ["Group", "Row", "Task", "Budget", "Seeds", "Peer", "Measures"]
    lines = [
        [
            group,
            row.name,
            row.task,
            row.job.budget,
            str(row.seeds),
            ", ".join(peer.name for peer in row.peers),
            " ".join(row.measures),
        ]
        for group, members in GROUPS.items()
        for row in members
        if row in rows
    ]
    widths = [max(map(len, column)) for column in zip(headings, *lines, strict=True)]
    for line in headings, *lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    print(f"About {sum(row.seconds * row.seeds for row in rows) / 60:.0f} CPU minutes in all.")


def write_pages(store):
    for page in PAGES:
        text = tables.written(page.read_text(encoding="utf-8"), store, GROUPS)
        page.write_text(text, encoding="utf-8")
    version = code_version()
    for row in ROWS.values():
        if any(each["version"] != version for each in store.records(row, OURS, row.job)):
            print(f"{row.name} was measured on other code than today's.")


def main(words=None):
    options = parse(words)
    rows, store = chosen_rows(options.names), Store(options.store)
    if options.list:
        return show_rows(rows)
    if options.write:
        return write_pages(store)
    if options.peers:
        failures = measure(peer_runs(rows, options, store, checks=False), options, store)
        failures += measure(peer_runs(rows, options, store, checks=True), options, store)
    else:
        failures = measure(our_runs(rows, options), options, store)
    for members in GROUPS.values() if not options.tiny else []:
        if table := tables.group_table(store, [row for row in members if row in rows]):
            print(f"\nStored:\n{table}")
    return f"{failures} runs failed." if failures else None


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Stopped. The runs that ended are stored, and the same command goes on.")
