"""The claims' quick modes run, and their intervals and stored measurements are right."""

import importlib
import math
from pathlib import Path

import pytest

from experiments.claims.low_rank import LowRank
from experiments.claims.study import Study, exponent, mean_of
from torchlmdp.evaluation import mean_return
from torchlmdp.policies import UniformPolicy

CLAIMS = Path(__file__).parents[2] / "experiments" / "claims"
NAMES = sorted({path.stem for path in CLAIMS.glob("*.py")} - {"study", "low_rank"})


@pytest.mark.parametrize("name", NAMES)
def test_a_quick_run_draws_its_figure_and_a_second_one_only_reads(name, tmp_path):
    main = importlib.import_module(f"experiments.claims.{name}").main
    results = main(["--quick", "--out", str(tmp_path)])
    estimates = [each for points in results.values() for each in points.values()]
    assert estimates and all(math.isfinite(each.value) for each in estimates)
    assert any(each.value > 0 for each in estimates)
    assert (tmp_path / f"{name}_quick.png").read_bytes().startswith(b"\x89PNG")
    (store,) = tmp_path.glob("*.jsonl")
    stored = store.read_text()
    assert main(["--quick", "--out", str(tmp_path)]) == results
    assert store.read_text() == stored


def test_a_measurement_is_not_reused_once_the_code_has_changed(tmp_path, monkeypatch):
    def measured():
        return Study("version", "", ["--out", str(tmp_path)]).measure(lambda: next(readings))

    readings = iter([{"value": 1}, {"value": 2}])
    assert measured() == measured() == {"value": 1}
    monkeypatch.setattr("experiments.claims.study.code_version", lambda: "other")
    assert measured() == {"value": 2}


def test_intervals_and_exponents_by_hand():
    assert mean_of([1, 2, 3]) == pytest.approx((2, 2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5), 1e-3)
    assert exponent([1, 2, 4], [3, 12, 48]) == "2.00 ± 0.00"


def test_the_low_rank_task_knows_its_values():
    class Blind(LowRank):
        best_reach = None  # Without its ground truth, a return is the mean of the rewards.

    exact, sampled = (
        mean_return(env, UniformPolicy(env.spec), 20_000) for env in (LowRank(50, 0), Blind(50, 0))
    )
    assert exact != sampled and exact == pytest.approx(sampled, abs=0.03)
