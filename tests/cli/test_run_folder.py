import re
import signal
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.api_pb2 import STATUS_SUCCESS
from tensorboard.plugins.hparams.metadata import (
    parse_experiment_plugin_data,
    parse_session_end_info_plugin_data,
    parse_session_start_info_plugin_data,
)
from werkzeug import Client, Response

import torchlmdp
from torchlmdp import dashboard
from torchlmdp.envs import SparseLock
from torchlmdp.features import Gate
from torchlmdp.runs import figures
from torchlmdp.runs.curves import Curves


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
    assert re.search(r"600/600 .*, return 0.9]\s*$", cli.err)
    short = [episodes for episodes, value in result["return_curve"] if value < 0.95 * 0.9]
    reached = min(episodes for episodes, _ in result["return_curve"] if episodes > max(short))
    assert result["episodes_to_optimum"] == reached and f"reached by episode {reached}" in cli.out
    assert f"torchlmdp.dashboard {Path('run').resolve()}" in cli.out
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
    titles = {"My own figure, by episodes", "Learned features' odd loss, by episodes"}
    assert titles <= {chart.title for chart in charts(events)}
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
    assert {"codes/step_1", "codes/step_2"} <= events.keys()
    assert len(np.loadtxt("run/projector/step_2_codes.tsv")) == 60


@pytest.mark.parametrize("task", ["env.id=CartPole-v1", "env.id=my_module:Endless-v0 env.copies=1"])
def test_codes_need_no_true_states_and_no_episode_as_long_as_the_horizon(cli, task):
    settings = "env=gym", *task.split(), "env.horizon=500", "featurizer=identity", "algo=watcher"
    cli.train(*settings, "episodes=10", "eval_episodes=1", cli.own_configs)
    codes = np.loadtxt("run/projector/all_steps_codes.tsv")
    header, *labels = Path("run/projector/all_steps_actions.tsv").read_text().splitlines()
    assert header == "action\tstep" and 200 < len(labels) == len(codes) <= 500
    actions, steps = zip(*(label.split("\t") for label in labels), strict=True)
    assert set(actions) == {"action 0", "action 1"} and {"0", "1", "2"} <= set(steps)
    if "Endless" in task:  # Its first entry is 1 until the walker has moved.
        assert (codes[np.array(steps) == "0", 0] == 1).all() and not codes[:, 0].all()
    assert cli.events("run")["codes/all_steps"][0][1].image.width > 300


def test_the_legend_and_the_labels_cover_nothing(monkeypatch):
    monkeypatch.setattr(
        figures, "_pixels", lambda figure: figure.draw_without_rendering() or figure
    )
    result = {"return": 1, "optimal_return": 1, "uniform_return": 0, "episodes": 900}
    result |= {"reward_threshold": 0.9, "warnings": ["It costs $1, or $2. " * 5, "Another"]}
    result |= {"episodes_to_optimum": 900, "return_curve": [[20, 0], [900, 1]]}
    summary = figures.summary_figure(result, [1, 0.5])
    legend = summary.legends[0].get_window_extent()
    (warnings,) = summary.texts
    assert "It costs $1" in warnings.get_text() and "Another" in warnings.get_text()
    for box in legend, warnings.get_window_extent():
        assert 0 <= box.x0 < box.x1 <= summary.bbox.x1
        assert not any(box.overlaps(axes.get_tightbbox()) for axes in summary.axes)

    gates = figures.gates_figure({f"a long array's name[{n}]": n % 2 * n for n in range(500)})
    labels = gates.axes[0].get_yticklabels()
    assert labels[0].get_text().endswith("[499]") and labels[0].get_fontsize() >= 12
    boxes = [label.get_window_extent() for label in labels]
    assert all(box.count_overlaps(boxes) == 1 and box.x0 >= 0 for box in boxes)


def test_a_stopped_run_printed_a_live_view_and_is_marked_as_unfinished(cli, fuse):
    settings = *cli.corridor, "algo=lsvi_ucb", "episodes=60", fuse(40, int(signal.SIGINT))
    assert cli.attempt(*settings, "hydra.run.dir=run") == 130
    assert f"torchlmdp.dashboard {Path('run').resolve()}" in cli.out
    events = cli.events("run")
    assert "_hparams_/session_end_info" not in events
    assert [value.simple_value for _, value in events["run/finished"]] == [0]

    assert cli.attempt("resume=run") == 0
    events = cli.events("run")
    content = events["_hparams_/session_end_info"][0][1].metadata.plugin_data.content
    assert parse_session_end_info_plugin_data(content).status == STATUS_SUCCESS
    assert [value.simple_value for _, value in events["run/finished"]] == [0, 1]


def test_the_curve_of_long_episodes_costs_less_than_learning(cli, monkeypatch):
    monkeypatch.setattr("torchlmdp.runs.curves._CHEAP_STEPS", 6)  # Two of the corridor's episodes.
    result = cli.train(*cli.corridor, "algo=lsvi_ucb", "episodes=32", "eval_episodes=300")
    on_the_curve = result["eval_episodes"] - result["check_episodes"] - 300 - 30 - 1
    assert on_the_curve == 2 * (len(result["return_curve"]) - 1) > 0


def test_the_curve_starts_before_an_early_success(cli):
    result = cli.train(*cli.corridor, "algo=lsvi_ucb", "episodes=2000")
    assert len([episodes for episodes, _ in result["return_curve"] if episodes < 200]) >= 3


def test_the_curve_of_deep_sea_shows_the_learning(cli, monkeypatch):
    pytest.importorskip("bsuite")

    class Enough(BaseException):
        pass

    def first(self, value):
        assert value < 0.5
        raise Enough

    monkeypatch.setattr(Curves, "add_return", first)
    with pytest.raises(Enough):
        cli.attempt("+exp=deep_sea")


def test_what_a_sweep_varies_comes_first(cli):
    assert cli.attempt("-m", *cli.corridor, "seed=3,4", "hydra.sweep.dir=sweep") == 0
    content = cli.events("sweep/0")["_hparams_/experiment"][0][1].metadata.plugin_data.content
    columns = parse_experiment_plugin_data(content).hparam_infos
    assert [column.name for column in columns if column.differs] == ["seed"]
    assert len(columns) == 4  # One more would push the return off the screen.
    folders = {file.parent.as_posix() for file in Path("sweep").rglob("*tfevents*")}
    assert folders == {"sweep/0/MyEnv-v0-POEM-seed3", "sweep/1/MyEnv-v0-POEM-seed4"}


def test_a_run_is_named_by_its_task_its_algorithm_and_its_seed(cli):
    assert cli.attempt("+exp=auto", *cli.corridor[1:3], "episodes=5", "eval_episodes=1") == 0
    (folder,) = Path("outputs").iterdir()
    stored = cli.events(folder)["_hparams_/session_start_info"][0][1].metadata.plugin_data.content
    row = parse_session_start_info_plugin_data(stored).group_name
    assert all(name.startswith("MyEnv-v0-auto-seed0") for name in (folder.name, row))


def test_a_network_behind_a_selection_shows_its_codes_and_an_episode(cli, monkeypatch):
    drawn, draw = {}, figures.episode_figure
    monkeypatch.setattr(figures, "episode_figure", lambda each: drawn.update(each) or draw(each))
    task = "env.id=Pendulum-v1", "env.horizon=50", "steps=300", "eval_episodes=1"
    cli.train("+exp=auto", *task)
    assert {"codes/all_steps", "summary/episode"} <= cli.events("run").keys()
    assert np.loadtxt("run/projector/all_steps_codes.tsv").shape[1] > 3
    assert list(drawn) == ["x0", "x1", "x2", "Action", "Reward"]
    # Each reward follows from the inputs and the action that are drawn above it.
    cos, sin, speed, torque, reward = (values.double() for values in drawn.values())
    cost = sin.atan2(cos) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    assert reward.shape == (50, 1) and torch.allclose(reward, -cost, atol=1e-4)


@pytest.mark.usefixtures("undrawn_figures")
def test_only_whole_episodes_are_plotted_and_against_the_budgets_unit(cli):
    # Each step costs 1 and no episode reaches the goal, so a whole one returns −20.
    cli.train("+exp=mountain_car", "env.horizon=20", "steps=110", "eval_episodes=1")
    events = cli.events("run")
    for tag in "train/return", "charts/episodic_return":
        points = [(step, value.simple_value) for step, value in events[tag]]
        assert points == [(step, -20) for step in range(20, 101, 20)]
    assert all(chart.title.endswith("by environment steps") for chart in charts(events))


def test_the_dashboard_command_serves_tensorboard_with_nothing_hidden(tmp_path):
    board = dashboard.configured([str(tmp_path), "--port=0", "--load_fast=false"])
    server = board.server_class(Response("TensorBoard"), board.flags)
    with closing(server.socket):
        client = Client(server.app)
        assert "ignoreOutliers: false" in client.get("/").text
        assert {client.get(path).text for path in ("/?smoothing=0", "/data")} == {"TensorBoard"}


def test_a_larger_budget_replaces_the_settings_that_are_shown(cli):
    settings = *cli.corridor, "algo=lsvi_ucb", "episodes=20", "seed=0,1"
    assert cli.attempt("-m", *settings, "hydra.sweep.dir=sweep") == 0
    assert cli.attempt("resume=sweep/0", "episodes=30") == 0, cli.err
    events = cli.events("sweep/0")
    assert hparams(events)["settings"].string_value.startswith("episodes=30 ")
    assert len(events["settings/text_summary"]) == 1 and "episodes: 30" in text(events, "settings")


def test_long_text_is_wrapped(cli):
    result = cli.train("+exp=auto", *cli.corridor[1:3], "episodes=10", "eval_episodes=5")
    shown = text(cli.events("run"), "choices")
    assert shown.split() == " ".join(result["choices"]).split()
    assert max(map(len, shown.splitlines())) <= 110 < len(result["choices"][0])
