from pathlib import Path

import pytest

from napari_srma.core.errors import InputError, ResultExistsError
from napari_srma.gui.state.jobs import JobRunner, Status


@pytest.fixture
def job(scheduler):
    return JobRunner(scheduler)


def test_result_is_delivered_after_the_runner_becomes_idle(job, scheduler):
    replies = []
    job.submit_request(lambda _: 7, lambda result: replies.append((result, job.is_busy)))
    assert job.is_busy
    scheduler.run_until_idle()
    assert replies == [(7, False)]


def test_request_while_busy_supersedes_earlier_requests(job, scheduler):
    results, busy_states = [], []
    job.busy_changed.connect(lambda: busy_states.append(job.is_busy))
    request_ids = [
        job.submit_request(lambda _, value=value: value, results.append) for value in "abc"
    ]
    assert len(scheduler.workers) == 1
    scheduler.run_until_idle()
    assert (request_ids, results, busy_states) == ([1, 2, 3], ["c"], [True, False])


def test_superseded_work_is_cancelled_and_its_error_is_dropped(job, scheduler):
    stages = []

    def run_task(progress):
        progress.advance()
        stages.append("finished")

    job.submit_request(run_task, stages.append)
    job.submit_request(lambda _: "second", stages.append)
    scheduler.run_until_idle()
    assert (stages, job.status) == (["second"], Status())


def test_discard_drops_a_reply_that_is_already_computed(job, scheduler):
    results = []
    job.submit_request(lambda _: 1, results.append)
    scheduler.run_workers()
    job.discard_requests("Changed.")
    assert not job.is_busy
    scheduler.run_until_idle()
    assert (results, job.status.message) == ([], "Changed.")


def test_cancel_keeps_a_result_that_is_already_computed(job, scheduler):
    results = []
    job.submit_request(lambda _: 1, results.append)
    scheduler.run_workers()
    job.cancel_requests()
    scheduler.run_until_idle()
    assert results == [1]


def test_cancel_stops_work_at_its_next_progress_report(job, scheduler):
    job.submit_request(lambda progress: progress.advance(), pytest.fail)
    job.cancel_requests()
    scheduler.run_until_idle()
    assert job.status == Status("Cancelled.")


@pytest.mark.parametrize(("is_discarded", "expected"), [(False, [2]), (True, [])])
def test_only_the_latest_partial_result_of_a_live_request_is_delivered(
    job, scheduler, is_discarded, expected
):
    partial_results = []

    def run_task(progress):
        progress.publish_partial_result(1)
        progress.publish_partial_result(2)

    job.submit_request(run_task, lambda _: None, on_partial_result=partial_results.append)
    scheduler.run_workers()
    if is_discarded:
        job.discard_requests()
    scheduler.run_until_idle()
    assert partial_results == expected


@pytest.mark.parametrize(
    ("error", "expected_text", "is_unexpected"),
    [
        (InputError("a.svs is damaged."), "a.svs is damaged.", False),
        (RuntimeError("CUDA out of memory"), "too little free memory", False),
        (KeyError("grid"), "KeyError('grid')", True),
    ],
)
def test_errors_become_warnings(job, scheduler, error, expected_text, is_unexpected):
    def run_task(_):
        raise error

    unexpected_errors = []
    job.unexpected_error.connect(unexpected_errors.append)
    job.submit_request(run_task, pytest.fail)
    scheduler.run_until_idle()
    assert job.status.is_warning
    assert expected_text in job.status.message
    assert "--" not in job.status.message
    assert bool(unexpected_errors) == is_unexpected


def test_save_survives_cancel_discard_and_later_requests(job, scheduler):
    events = []
    job.submit_save(lambda overwrite: events.append("saved"), Path("a"), pytest.fail)
    job.cancel_requests()
    job.discard_requests()
    job.submit_request(lambda _: "later", events.append)
    scheduler.run_until_idle()
    assert (events, job.status.message) == (["saved", "later"], "Saved a")


@pytest.mark.parametrize(
    ("is_confirmed", "expected_calls", "expected_message"),
    [(True, [False, True], "Saved a"), (False, [False], "Nothing was saved.")],
)
def test_save_overwrites_only_after_confirmation(
    job, scheduler, is_confirmed, expected_calls, expected_message
):
    calls = []

    def write_output(overwrite):
        calls.append(overwrite)
        if not overwrite:
            raise ResultExistsError(Path("a"))

    job.submit_save(write_output, Path("a"), lambda _: is_confirmed)
    scheduler.run_until_idle()
    assert (calls, job.status.message) == (expected_calls, expected_message)
