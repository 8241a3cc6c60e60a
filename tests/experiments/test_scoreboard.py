"""Every row of the scoreboard runs, and its figures are stored and published as promised."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from experiments.common import ROOT
from experiments.scoreboard import __main__ as cli
from experiments.scoreboard import tables
from experiments.scoreboard.measures.intervals import coverage
from experiments.scoreboard.model import Job, Peer, Row
from experiments.scoreboard.rows import GROUPS
from experiments.scoreboard.runner import Run, installed
from experiments.scoreboard.store import OURS, Store, check_of
from experiments.scoreboard.worker import measure

pytestmark = pytest.mark.usefixtures("undrawn_figures")

PACKAGES = installed(sys.executable)
PEERS = {row.name: peer for row in cli.ROWS.values() for peer in row.peers}
ORIGIN = {"commit": "abc1234", "machine": "a processor"}

PEER = Peer(
    "Rival", Job("peer", {"steps": 10}), "return", 475, Job("check", {"task": "poles:Pole"})
)
ROW = Row("pole", "A pole", Job("ours", {"steps": 10}), ("return",), 1, peers=(PEER,))


def tiny_figures(job):
    if missing := set(job.needs) - PACKAGES.keys():
        pytest.skip(f"needs {missing}")
    return measure(job.function, 0, job.sized(tiny=True))


@pytest.mark.parametrize("row", cli.ROWS.values(), ids=cli.ROWS)
def test_row_gives_its_figures(row):
    figures = tiny_figures(row.job)
    # The runner adds the cost of the process, and an estimate may decline to give an interval.
    optional = {"seconds", "gigabytes", "width", "clicks_low", "clicks_high", "width_over_ips"}
    assert set(row.measures) - optional <= figures.keys()
    assert set(row.measures) <= tables.HEADINGS.keys()
    assert np.isfinite(list(figures.values())).all()


@pytest.mark.parametrize("peer", PEERS.values(), ids=PEERS)
def test_peer_gives_its_score(peer):
    score = tiny_figures(peer.job)[peer.score]
    if peer.score == "digits":  # A tiny problem is solved as exactly as a large one.
        assert score >= peer.bar
    elif peer.score == "return":  # It has not learned yet, so a bar that it passed would be idle.
        assert -np.inf < score < peer.bar
    elif "world" in peer.job.arguments:  # Its share counts from uniform play, so may be negative.
        assert -1 <= score <= 1
    else:
        assert 0 <= score <= 1


@pytest.mark.parametrize(
    ("row", "size", "least"), [("wine", {"rounds": 200}, 0.8), ("banded", {"rows": 600}, 0.5)]
)
def test_the_quick_peers_learn(row, size, least):
    peer = PEERS[row]
    assert tiny_figures(replace(peer.job, tiny=size))[peer.score] > least


def test_peers_get_floats_and_the_published_schedule():
    sb3 = pytest.importorskip("experiments.scoreboard.peers.sb3")
    assert sb3.make("minigrid:MiniGrid-Empty-8x8-v0").observation_space.dtype == np.float32
    trainer = sb3.Trainer(0, "mountain_car", "MountainCar-v0", 1)
    trainer.learn(lambda steps: steps >= 240)
    # ε falls from 1 to 0.07 over 24,000 steps, whatever our budget is.
    assert trainer.model.exploration_rate == pytest.approx(1 - 0.93 * 240 / 24_000, abs=1e-3)


def test_an_interval_that_is_not_given_neither_holds_nor_misses():
    bounds = (0, 2), (2, 5), (np.nan, np.nan)
    found = coverage([SimpleNamespace(value=1, low=low, high=high) for low, high in bounds], 1)
    assert [found[key] for key in ("held", "missed", "declined", "width")] == [1, 1, 1, 2.5]


def test_figures_last_until_the_code_or_the_job_changes(tmp_path):
    store, first = Store(tmp_path / "figures.jsonl"), Run(ROW, OURS, ROW.job, 1000, "old")
    peer = Run(ROW, PEER.name, PEER.job, 1000, "2.9")
    for run in first, first._replace(seed=1001), peer:
        store.add(run, {"return": 1}, ORIGIN)
    assert store.has(first)
    assert not store.has(first._replace(version="new"))
    assert not store.has(first._replace(job=Job("ours", {"steps": 20})))

    store.add(first._replace(version="new"), {"return": 2}, ORIGIN)
    assert [each["figures"] for each in store.records(ROW, OURS, ROW.job)] == [{"return": 2}]
    assert store.has(peer)


def test_a_peer_is_published_only_once_it_solves_the_clean_task(tmp_path):
    store = Store(tmp_path / "figures.jsonl")

    def page():
        text = "Before\n<!-- table: poles -->\nstale\n<!-- end -->\nAfter\n"
        return tables.written(text, store, {"poles": [ROW]})

    assert page() == "Before\n<!-- table: poles -->\n<!-- end -->\nAfter\n"
    for seed, value in enumerate([500, 100, 480]):
        store.add(Run(ROW, OURS, ROW.job, seed, "v"), {"return": value}, ORIGIN)
    store.add(Run(ROW, PEER.name, PEER.job, 0, "2.9"), {"return": 21.5}, ORIGIN)
    check = Run(ROW, check_of(PEER), PEER.check, 0, "2.9")
    store.add(check, {"return": 30, "steps": 1000}, ORIGIN)
    assert "| 3 | 480 (100 to 500) |" in page()
    assert "Rival" not in page()

    store.add(check, {"return": 500, "steps": 1000}, ORIGIN)
    assert "| Rival | 10 steps | 1 | 21.5 |" in page()
    assert "500 after 1,000 steps of Pole" in page()


def test_the_results_page_shows_the_stored_figures():
    page = "".join(each.read_text(encoding="utf-8") for each in cli.PAGES)
    assert set(GROUPS) <= set(re.findall(r"<!-- table: (\w+) -->", page))
    assert tables.written(page, Store(), GROUPS) == page, "Run the scoreboard with --write."


def test_the_command_stores_a_seed_and_does_not_measure_it_again(tmp_path):
    path = tmp_path / "figures.jsonl"
    words = ["lasso_one", "--seeds", "1000", "--store", path]
    command = [sys.executable, "-m", "experiments.scoreboard", *words]
    outputs = [subprocess.check_output(command, cwd=ROOT, text=True) for _ in range(2)]
    record = json.loads(path.read_text())
    assert ["seed 1000" in output for output in outputs] == [True, False]
    assert record["figures"]["digits"] > 7
    assert 0.1 < record["figures"]["gigabytes"] < 100
    assert record["machine"]
