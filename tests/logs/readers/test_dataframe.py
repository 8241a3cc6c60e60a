"""A DataFrame gives the log that its user meant, or a refusal that names the cause."""

import datetime
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch

from torchlmdp import InputError
from torchlmdp.algorithms import LoggedData, fit_offline
from torchlmdp.features import Identity

FIELDS = "observations", "actions", "rewards", "next_observations", "terminated", "steps"


def coupons(episodes=60, length=4):
    """A coupon costs 1, and brings 3 at the next step."""
    rows = np.arange(episodes * length)
    frame = pd.DataFrame({"episode": rows // length, "step": rows % length, "row": rows})
    given = pd.Series(np.random.default_rng(0).random(len(rows)) < 0.5)
    frame["warm"] = given.groupby(frame.episode).shift(1, fill_value=False)
    frame["action"] = np.where(given, "coupon", "nothing")
    return frame.assign(reward=3.0 * frame.warm - given)


def read(frame, observations=("row",), **keywords):
    return LoggedData.from_frame(frame, observations=observations, **keywords)


def assert_same(one, other):
    for name in *FIELDS, "truncated":
        assert torch.equal(getattr(one, name), getattr(other, name)), name


def test_observations_are_asked_for_with_the_columns_that_are_left():
    with pytest.raises(InputError, match=r"observations=\['row', 'warm'\]"):
        LoggedData.from_frame(coupons())


def test_only_named_columns_are_read():
    frame = coupons().assign(time=5, next_row=-1, pscore=7, copy=lambda rows: rows.reward)
    assert_same(read(frame), read(coupons()))
    data = read(frame.assign(propensity=3.5), ["row", "next_row", "time", "propensity"])
    assert data.observations[1].tolist() == [1, -1, 5, 3.5] and data.propensities is None
    assert read(frame.assign(propensity=3.5), propensity=False).propensities is None
    assert read(frame.assign(propensity=0.5)).propensities.unique().tolist() == [0.5]


def test_a_log_of_single_decisions_needs_no_episodes_and_no_context():
    frame = pd.DataFrame({"action": ["a", "b", "c"] * 100, "reward": [0, 1, 0.5] * 100})
    data = LoggedData.from_frame(frame, None, observations=[])
    assert data.horizon == 1 and data.terminated.all() and not data.steps.any()
    policy = fit_offline(data, Identity(data.space)).policy
    for given in frame[:2], frame.loc[:1, []], [{}, {}]:
        assert policy.act(given, 0).tolist() == ["b", "b"]
    assert policy.action_values(frame[:1], 0)[0].tolist() == pytest.approx([0, 1, 0.5], abs=0.03)
    assert_same(data, read(frame.assign(episode=frame.index, time=0, done=False), []))


WEEKS = [datetime.date(2025, 3, 3) + datetime.timedelta(weeks=week) for week in range(4)]


@pytest.mark.parametrize(
    "times",
    [
        WEEKS,
        [day.isoformat() for day in WEEKS],
        pd.to_datetime(WEEKS).tz_localize("Europe/Berlin"),
        pd.bdate_range("2025-03-06", periods=4),  # Thursday to Tuesday.
        pd.date_range("2025-01-01", periods=4, freq="MS"),
        pd.period_range("2025-11", periods=4, freq="M"),
        pd.Categorical(["one", "two", "six", "ten"], ["one", "two", "six", "ten"], ordered=True),
        ["8", "9", "10", "11"],
        ["09:00:00", "09:30:00", "10:00:00", "10:30:00"],
        [Decimal(tenths) / 10 for tenths in range(4)],
        [1_700_000_000_000_000_000 + tick for tick in range(4)],
        [1, 2, 3, 4],
    ],
)
def test_rows_newest_first_are_put_in_order_or_refused(times):
    frame = coupons()
    frame["when"] = pd.Series(times).iloc[frame.pop("step")].reset_index(drop=True)
    assert_same(read(frame[::-1], step="when"), read(coupons()))
    with pytest.raises(InputError, match=r"orders each episode's rows in step=.*'when'"):
        read(frame[::-1])


@pytest.mark.parametrize("origin", [0, pd.Timestamp("2025-01-01")])
def test_irregular_times_only_order_the_rows(origin):
    frame = coupons()
    days = np.random.default_rng(0).integers(1, 30, len(frame)).cumsum()
    frame["when"] = origin + (pd.to_timedelta(days, "D") if origin else days)
    assert_same(read(frame.sample(frac=1, random_state=0), step="when"), read(coupons()))


def test_a_last_row_without_an_action_shows_where_its_episode_arrived():
    frame = pd.DataFrame(
        {
            "id": ["b", "a", "a", "b", "a"],
            "day": [2, 3, 1, 1, 2],
            "x": [21, 12, 10, 20, 11],
            "dose": [0, None, 2, 3, 0],
            "gain": [4, None, 1, 3, 2],
        }
    )
    data = LoggedData.from_frame(frame, "id", "dose", "gain", step="day", observations=["x"])
    assert data.observations.flatten().tolist() == [10, 11, 20, 21]
    assert data.next_observations.flatten().tolist()[:3] == [11, 12, 21]
    assert data.actions.tolist() == [2, 0, 3, 0] and data.rewards.tolist() == [1, 2, 3, 4]
    assert data.terminated.tolist() == [False, True, False, True]
    assert data.frame_rows.tolist() == [2, 4, 3, 0] and data.frame_length == 5


@pytest.mark.parametrize("name", ["step", "visit"])
def test_an_episode_is_cut_at_a_gap_and_later_rows_keep_their_step(name):
    frame = coupons(3, 5).drop(index=[7, 10]).rename(columns={"step": name})
    data = read(frame, step=name)
    assert data.observations.flatten().tolist() == [0, 1, 2, 3, 4, 5, 8, 9, 11, 12, 13, 14]
    assert data.steps.tolist() == [0, 1, 2, 3, 4, 0, 3, 4, 1, 2, 3, 4]
    assert data.truncated.nonzero().flatten().tolist() == [5]
    assert (data.next_observations - data.observations)[~data.terminated].eq(1).all()
    stated = read(frame.assign(after=frame.row + 1), step=name, next_observations=["after"])
    assert len(stated) == 13 and stated.truncated.nonzero().flatten().tolist() == [6]
    assert (stated.next_observations - stated.observations).eq(1).all()


def test_missing_rows_do_not_change_what_is_learned():
    frame = coupons(400, 3)
    data = read(frame[(frame.step != 1) | (frame.episode % 4 == 0)], ["warm"])
    policy = fit_offline(data, Identity(data.space), discount=None, pessimism=0).policy
    cold = pd.DataFrame({"warm": [False] * 3})
    assert policy.act(cold, [0, 1, 2]).tolist() == ["coupon", "coupon", "nothing"]
    assert policy.action_values(cold, 0)[0].tolist() == pytest.approx([4, 2], abs=0.2)


def test_steps_count_to_a_shared_deadline_but_from_staggered_starts():
    frame = coupons()
    late = frame[frame.step >= frame.episode % 3]
    assert read(late, terminated=True).steps.tolist() == late.step.tolist()
    assert_same(read(frame.assign(step=frame.step + frame.episode % 3)), read(frame))


@pytest.mark.parametrize(
    "names", [("terminals", "timeouts"), ("terminations", "truncations"), ("over", "cut")]
)
@pytest.mark.parametrize("ragged", [False, True])
def test_ends_under_other_names_are_asked_for(names, ragged):
    frame = coupons().query("step < 3 or episode % 3 > 0") if ragged else coupons()
    last = ~frame.episode.duplicated(keep="last")
    odd = frame.episode % 2 == 1
    usual = frame.assign(terminated=last & odd, truncated=last & ~odd)
    other = usual.rename(columns={"terminated": names[0], "truncated": names[1]})
    with pytest.raises(InputError, match=f"{names[0]}.*{names[1]}.*terminated="):
        read(other)
    assert_same(read(other, terminated=names[0], truncated=names[1]), read(usual))
    assert_same(read(other.assign(done=last), terminated="done", truncated=names[1]), read(usual))
    assert read(usual).terminated.sum() == 30
    with pytest.raises(InputError, match=names[1]):
        read(other.assign(done=last), terminated="done")


def test_episodes_of_several_lengths_need_their_ends_stated():
    frame = coupons().query("step < 3 or episode % 3 > 0")
    with pytest.raises(InputError, match="ended or were cut short"):
        read(frame)
    assert read(frame, terminated=True).terminated.sum() == 60
    assert not read(frame, terminated=False).terminated.any()


def test_decimals_and_large_numbers_keep_their_values():
    frame = coupons()
    frame["price"] = [Decimal(row) / 4 for row in range(len(frame))]
    frame["sent"] = 1_700_000_000 + frame.row
    data = read(frame.assign(reward=frame.price), ["price", "sent"])
    assert data.observations[5].tolist() == [1.25, 1_700_000_005] and data.rewards[5] == 1.25
    assert torch.equal(data.space.batch(frame), data.observations)


@pytest.mark.parametrize(
    "cell", ["1,230", "0,5", "10.5%", "-", "$12", "(3)", "1 230", "n/a", "−4", "12 kg", "1'230"]
)
@pytest.mark.parametrize("column", ["row", "reward"])
def test_numbers_left_as_text_are_refused_with_a_cell(cell, column):
    frame = coupons().astype({column: str})
    frame.loc[5, column] = cell
    with pytest.raises(InputError) as refusal:
        read(frame)
    assert all(part in str(refusal.value) for part in (column, repr(cell), "row 5"))


@pytest.mark.parametrize("column", ["action", "plan", "episode"])
def test_spellings_of_one_label_are_refused_unless_they_are_categories(column):
    frame = coupons(3, 1).assign(plan="pro").assign(**{column: ["Call", "call", "Call "]})
    with pytest.raises(InputError, match=r"spellings \['Call', '[Cc]all ?', '[Cc]all ?'\]"):
        read(frame, ["plan"])
    assert len(read(frame.astype({column: "category"}), ["plan"])) == 3


def test_labels_that_hold_digits_stay_labels():
    frame = coupons(3, 1).assign(
        age=["18-24", "25-34", "65+"],
        net=["3G", "4G", "5G"],
        code=pd.Categorical(["007", "7", "10%"]),
        action=["0%", "10%", "20%"],
    )
    data = read(frame, ["age", "net", "code"])
    assert data.space.categorical.all() and data.labels == ["0%", "10%", "20%"]


def test_flags_as_a_csv_file_spells_them():
    text = "episode,step,row,action,reward,terminated\n0,0,0,a,1,no\n0,1,1,b,1,Yes \n"
    assert read(pd.read_csv(io.StringIO(text))).terminated.tolist() == [False, True]


@pytest.mark.parametrize(
    ("change", "keywords", "message"),
    [
        (lambda f: f.rename(columns={"reward": "gain"}), {}, "no column 'reward'. Set reward="),
        (lambda f: f.drop(columns="episode"), {}, "say episode=None"),
        (lambda f: f, {"episode": None, "step": "step"}, "leave out step="),
        (lambda f: f, {"observations": ["reward"]}, "not known before the action"),
        (lambda f: f.assign(row=f.row.mask(f.index == 4)), {}, "row 4 has no row"),
        (lambda f: f.assign(row=f.action.mask(f.index == 4, " ")), {}, "row 4 has no row"),
        (lambda f: f.assign(action=f.action.mask(f.index == 4)), {}, "row 4 has no action"),
        (lambda f: f.assign(action=f.action.mask(f.step == 3)), {}, "a reward but no action"),
        (lambda f: f.assign(reward=f.reward.mask(f.index == 7)), {}, "row 7 has no finite reward"),
        (lambda f: f.assign(step=0), {}, "same step"),
        (lambda f: f.assign(step="01/02/2025"), {}, "'01/02/2025', which is neither"),
        (lambda f: f.assign(t=(f.row % 3 + 1).cumsum()), {"step": "t"}, "t skips between 67%"),
        (lambda f: f.assign(terminated=f.step == 1), {}, "but its episode goes on"),
        (lambda f: f.assign(row="id " + f.row.astype(str)), {}, "text with 240 different"),
        (lambda f: f.assign(row=f.row.map("{:,} km".format)), {}, "numbers as text"),
        (lambda f: f.assign(row=pd.Timestamp(0)), {}, "row holds times"),
        (lambda f: f.assign(row="2025-03-01"), {}, "row holds times"),
        (lambda f: f.assign(to=0), {"next_observations": ["to"]}, "not its episode's next row"),
        (lambda f: f.assign(propensity=33), {}, r"propensities\[0\] is 33"),
        (lambda f: f.assign(action=0, action_mask="[1, 0]"), {}, "saved as text"),
    ],
)
def test_a_flawed_frame_is_refused_by_name(change, keywords, message):
    with pytest.raises(InputError, match=message):
        read(change(coupons()), **keywords)
