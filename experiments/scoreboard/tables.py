"""Markdown tables of the stored figures, and their places in docs/results.md."""

import re
from statistics import median

from experiments.scoreboard.store import OURS, check_of

HEADINGS = {
    "cost_over_riccati": "Cost over the Riccati solution's",
    "return": "Return",
    "share": "Share of optimal",
    "held_out": "Accuracy on other rows",
    "mean_reward": "Mean reward while learning",
    "episodes_to_solve": "Episodes to solve it",
    "without_gate": "Return without the gate",
    "true_kept": "True inputs kept",
    "clutter_kept": "Clutter inputs kept",
    "cells_reached": "Cells reached",
    "cells_visited": "Cells visited",
    "cells": "Of",
    "plan_seconds": "Seconds a plan",
    "steps": "Steps",
    "logged": "The log's return",
    "truth": "True value",
    "estimate": "Mean estimate",
    "width": "Mean width",
    "held": "Held",
    "missed": "Missed",
    "declined": "No interval",
    "clicks": "Estimate",
    "clicks_low": "From",
    "clicks_high": "To",
    "observed_low": "The uniform log's, from",
    "observed_high": "To",
    "width_over_ips": "Width over IPS's",
    "digits": "Digits of the gap",
    "estimated_megabytes": "Estimated MB",
    "added_megabytes": "MB added at the peak",
    "microseconds": "µs a round",
    "slowest_call": "Slowest call, ms",
    "seconds": "Seconds",
    "gigabytes": "GB",
}
WITH_RANGE = {"return", "share", "held_out", "episodes_to_solve", "clutter_kept", "cells_reached"}
WITH_RANGE |= {"cost_over_riccati", "slowest_call"}
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)


def number(value):
    """Three significant digits, and every digit before the point."""
    text = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return text.replace("-", "−")


def cell(records, measure):
    """The median, and for a score the range of the seeds."""
    values = [each["figures"][measure] for each in records if measure in each["figures"]]
    if not values:
        return ""
    middle, low, high = number(median(values)), number(min(values)), number(max(values))
    return f"{middle} ({low} to {high})" if measure in WITH_RANGE and low != high else middle


def markdown(headings, lines):
    """Columns that are empty in every line are left out."""
    if not lines:
        return ""
    shown = [index for index in range(len(headings)) if any(line[index] for line in lines)]
    lines = [headings, ["---"] * len(headings), *lines]
    return "".join(f"| {' | '.join(line[index] for index in shown)} |\n" for line in lines)


def solves(peer, records):
    return bool(records) and median(each["figures"][peer.score] for each in records) >= peer.bar


def evidence(store, row, peer):
    """What shows that the peer is set up well, in words, or None if nothing does yet."""
    if solves(peer, store.records(row, peer.name, peer.job)):
        return f"`{row.name}`: it passes the bar of {number(peer.bar)} in the table's own runs"
    checks = store.records(row, check_of(peer), peer.check) if peer.check else []
    if not solves(peer, checks):
        return None
    budget = peer.check.budget or f"{cell(checks, 'steps')} steps"
    task, score = peer.check.arguments["task"].split(":")[-1], cell(checks, peer.score)
    return f"`{row.name}`: the same set-up scores {score} after {budget} of {task}"


def group_table(store, rows):
    """Each row that was measured, with its published peers beneath it."""
    measures = [each for each in HEADINGS if any(each in row.measures for row in rows)]
    lines, notes = [], []

    def add_line(row, learner, job, records):
        figures = [cell(records, each) if each in row.measures else "" for each in measures]
        lines.append([f"`{row.name}`", row.task, learner, job.budget, str(len(records)), *figures])

    for row in rows:
        if records := store.records(row, OURS, row.job):
            add_line(row, OURS, row.job, records)
        for peer in row.peers:
            records = store.records(row, peer.name, peer.job)
            if records and (shown := evidence(store, row, peer)):
                add_line(row, peer.name, peer.job, records)
                notes.append(f"- {peer.name} ({records[0]['version']}) on {shown}.\n")
    if not notes:
        for line in lines:
            line[2] = ""
    table = markdown(["Row", "Task", "By", "Budget", "Runs", *map(HEADINGS.get, measures)], lines)
    return f"{table}\n{''.join(notes)}" if notes else table


def written(page, store, groups):
    """The page's text, with each table between its markers made anew."""

    def fill(match):
        opening, name, closing = match.groups()
        return opening + group_table(store, groups.get(name, [])) + closing

    return MARKED.sub(fill, page)
