"""Judging plans by the episodes that they play."""

from torchlmdp.planning.race import Race


def test_a_lucky_episode_does_not_win_but_a_clear_lead_does():
    race = Race()
    race.record("early", [5])
    race.record("late", [0, 8, 2, 6])
    assert race.winner().policy == "late"
    race.record("early", [9, 10, 9, 11])
    assert race.winner().policy == "early"


def test_a_newcomer_takes_the_place_of_the_worst():
    race = Race()
    for name, earned in zip("abcde", [3, 0, 2, 4, -1], strict=True):
        race.record(name, [earned])
    assert [each.policy for each in race.candidates] == list("edca")
