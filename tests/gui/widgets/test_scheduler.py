import threading

from napari_srma.gui.widgets.scheduler import QtScheduler


def test_every_worker_replies_once_on_the_main_thread(qtbot):
    scheduler, replies, worker_count = QtScheduler(), [], 200

    def raise_runtime_error():
        raise RuntimeError("CUDA out of memory")

    def record_reply(reply):
        replies.append((type(reply), threading.current_thread()))

    for _ in range(worker_count // 2):
        scheduler.run_in_thread(int, on_result=record_reply, on_error=record_reply)
        scheduler.run_in_thread(raise_runtime_error, on_result=record_reply, on_error=record_reply)
    qtbot.waitUntil(lambda: len(replies) == worker_count, timeout=30_000)
    main_thread = threading.main_thread()
    assert set(replies) == {(int, main_thread), (RuntimeError, main_thread)}
