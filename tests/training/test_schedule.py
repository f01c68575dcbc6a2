import pytest

from napari_srma.training.schedule import CosineSgdSchedule, Schedule


def test_time_limit_compresses_schedule():
    schedule = Schedule(600, learning_rate=1, seed=0, time_limit_seconds=100)
    assert (schedule.get_effective_step(10, 50), schedule.get_effective_step(400, 50)) == (300, 400)
    assert schedule.get_learning_rate(schedule.get_effective_step(20, 101)) == 0
    assert Schedule(600, learning_rate=1, seed=0).get_effective_step(10, 1e9) == 10


def test_cosine_sgd_rate_changes_only_between_epochs():
    schedule = CosineSgdSchedule(40, learning_rate=0.03, seed=0, epochs=4)
    rates = [schedule.get_learning_rate(step) for step in (0, 9, 10, 20)]
    assert rates == pytest.approx([0.03, 0.03, 0.015 * (1 + 0.5**0.5), 0.015])
