import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.metadata import (
    parse_experiment_plugin_data,
    parse_session_start_info_plugin_data,
)

import torchlmdp
from torchlmdp.envs import SparseLock
from torchlmdp.features import Gate
from torchlmdp.runs.run import Run


def text(events, tag):
    return events[f"{tag}/text_summary"][-1][1].tensor.string_val[0].decode()


def charts(events):
    layout = Layout.FromString(events["custom_scalars__config__"][-1][1].tensor.string_val[0])
    return [chart for category in layout.category for chart in category.chart]


def hparams(events):
    content = events["_hparams_/session_start_info"][0][1].metadata.plugin_data.content
    return parse_session_start_info_plugin_data(content).hparams


def test_the_summary_the_result_and_the_dashboard_agree(cli):
    result = cli.train(*cli.lock[:3], "episodes=600")
    assert result["return"] == pytest.approx(result["optimal_return"])
    assert result["episodes"] == 600 and 600 <= result["steps"] <= 1800
    assert 1000 < result["eval_episodes"] <= 2000 and result["seconds"] > 0
    assert "600/600" in cli.err
    assert f"tensorboard --logdir {Path('run').resolve()}" in cli.out
    assert f"step 1: {', '.join(result['selected_features']['1'])}" in cli.out

    events = cli.events("run")
    assert [position for position, _ in events["eval/return"]] == [
        episodes for episodes, _ in result["return_curve"]
    ]
    assert events["eval/return"][-1][1].simple_value == pytest.approx(result["return"])
    assert [position for position, _ in events["cover/true_coverage"]] == [0, 1, 2]
    assert {"cover/size", "emulator/worst_error"} <= events.keys()
    assert result["selected_features"]["1"][0] in text(events, "features/selected")
    assert {file.parent for file in Path("run").rglob("*tfevents*")} == {Path("run")}

    assert re.match(charts(events)[0].multiline.tag[0], "eval/return")
    for chart in charts(events):
        assert all(any(re.match(each, tag) for tag in events) for each in chart.multiline.tag)
        assert ", by " in chart.title


def test_a_stored_cover_reaches_every_live_state(cli):
    cli.train(*cli.lock[:3], "episodes=600")
    env, generator = SparseLock(32, 3, 3), torch.Generator().manual_seed(0)
    cover = torchlmdp.load_cover("run", 2)
    observations, state = env.reset(2000, generator), cover.start(2000, generator)
    for step in range(2):
        observations = env.step(cover.act(observations, step, state=state)).observations
    frequency = env.latent_states().bincount(minlength=4) / 2000
    assert (frequency >= 0.15 * env.best_reach()[2])[:3].all()
    with pytest.raises(torchlmdp.InputError, match="steps 0 to 2"):
        torchlmdp.load_cover("run", 3)


def test_a_loaded_policy_drives_a_vector_environment(cli):
    import my_module

    cli.train(*cli.corridor, "featurizer=rotated", cli.own_configs)
    venv = gymnasium.make_vec("MyEnv-v0", 4)
    with pytest.raises(torchlmdp.InputError, match="featurizer="):
        torchlmdp.load_policy("run")
    spec = torchlmdp.envs.ObservationSpec.of(venv.single_observation_space)
    policy = torchlmdp.load_policy("run", featurizer=my_module.Rotated(spec))
    observations, _ = venv.reset(seed=0)
    for step, right in enumerate([-1, 0, -1]):
        actions = policy.act(observations, np.full(4, step) if step else 0)
        assert actions.tolist() == [right] * 4
        observations, rewards, *_ = venv.step(actions)
    assert rewards.tolist() == [1] * 4


def test_feature_names_stay_plain_text(cli):
    names = [f"<b>{letter}</b> *x* | [y](z)\n# $\x1b[31m" for letter in "abcdef"]
    result = cli.train(*cli.corridor, "featurizer.names=['" + "','".join(names) + "']")
    assert set(result["selected_features"]["2"]) <= set(names) and "\x1b" not in cli.out
    html = markdown_to_safe_html(text(cli.events("run"), "features/selected"))
    assert set(re.findall(r"<(\w+)", html)) == {"pre", "code"}
    assert "&lt;/b&gt; *x* | [y](z)" in html


def test_learned_features_are_shown_against_the_true_states(cli):
    lock = "env=pcid_lock", "env.horizon=4", "featurizer=identity"
    result = cli.train(*lock, "algo=watcher", cli.own_configs)
    assert 1700 < result["eval_episodes"] <= 2000
    events = cli.events("run")
    assert all(events[f"codes/step_{step}"][0][1].image.width > 300 for step in (1, 2, 3))
    # The first three entries of this lock's observation are its state's indicator.
    codes = np.loadtxt("run/projector/step_2_codes.tsv")
    labels = Path("run/projector/step_2_states.tsv").read_text().splitlines()[1:]
    assert [f"state {state}\t2" for state in codes[:, :3].argmax(1)] == labels
    assert len(set(labels)) == 3
    assert "projector/step_2_codes.tsv" in Path("run/projector_config.pbtxt").read_text()

    assert events["norms"][0][1].histo.num == 2 and "empty" not in events
    assert "My own figure, by episodes" in [chart.title for chart in charts(events)]
    assert all(len(dict(points)) == len(points) for points in events.values())
    assert result["rules"][0] in cli.out and result["rules"][0] in text(events, "features/rules")
    assert result["kept_inputs"] == {"x1\n": "actions move it"}
    for tag, line in ("features/kept_inputs", r"x1\n: actions move it"), ("choices", "It acts"):
        assert line in cli.out and line in text(events, tag)
    with pytest.raises(torchlmdp.InputError, match="no covers"):
        torchlmdp.load_cover("run", 1)

    cli.train(*cli.corridor, folder="other")
    other = hparams(cli.events("other"))
    assert other.keys() == hparams(events).keys() and other["algo"].string_value == "POEM"


def test_the_inputs_that_a_penalty_kept_are_named(cli):
    lock = "env.inputs=16", "env.informative=4", "env.horizon=3", "env.actions=3", "env.live=2"
    network = "featurizer.hidden=[8]", "featurizer.strength=0.2", "featurizer.updates=100"
    result = cli.train("+exp=learned", *lock, *network, "episodes=400", "eval_episodes=20")
    (gate,) = [part for part in torchlmdp.load_policy("run").modules() if isinstance(part, Gate)]
    kept = {f"x{place}" for place in gate.surviving_entries().tolist()}
    assert result["kept_inputs"].keys() == kept and 0 < len(kept) < 16
    events = cli.events("run")
    assert f"{len(kept)} of 16 inputs" in text(events, "features/kept_inputs")
    assert all(events[tag][0][1].image.width > 300 for tag in ("summary", "summary/inputs"))


def test_the_curve_starts_before_an_early_success(cli):
    result = cli.train(*cli.corridor, "algo=lsvi_ucb", "episodes=2000")
    assert len([episodes for episodes, _ in result["return_curve"] if episodes < 200]) >= 3


def test_the_curve_of_deep_sea_shows_the_learning(cli, monkeypatch):
    pytest.importorskip("bsuite")

    class Enough(BaseException):
        pass

    def first(self, policy, episodes):
        assert self._measure(policy, episodes).value < 0.5
        raise Enough

    monkeypatch.setattr(Run, "_evaluate", first)
    with pytest.raises(Enough):
        cli.attempt("+exp=deep_sea")


def test_what_a_sweep_varies_comes_first(cli):
    assert cli.attempt("-m", *cli.corridor, "seed=3,4", "hydra.sweep.dir=sweep") == 0
    content = cli.events("sweep/0")["_hparams_/experiment"][0][1].metadata.plugin_data.content
    columns = parse_experiment_plugin_data(content).hparam_infos
    assert [column.name for column in columns if column.differs] == ["seed"]


def test_a_larger_budget_replaces_the_settings_that_are_shown(cli):
    settings = *cli.corridor, "algo=lsvi_ucb", "episodes=20", "algo.beta=0.5,1"
    assert cli.attempt("-m", *settings, "hydra.sweep.dir=sweep") == 0
    assert cli.attempt("resume=sweep/0", "episodes=30") == 0, cli.err
    events = cli.events("sweep/0")
    assert hparams(events)["episodes"].number_value == 30
    assert hparams(events)["algo.beta"].number_value == 0.5
    assert len(events["settings/text_summary"]) == 1 and "episodes: 30" in text(events, "settings")


def test_long_text_is_wrapped(cli):
    result = cli.train("+exp=auto", *cli.corridor[1:3], "episodes=10", "eval_episodes=5")
    shown = text(cli.events("run"), "choices")
    assert shown.split() == " ".join(result["choices"]).split()
    assert max(map(len, shown.splitlines())) <= 110 < len(result["choices"][0])
