"""A deterministic `Scheduler`, for testing the GUI's state without Qt."""

from collections import deque


class ManualDelayedCall:
    def __init__(self, scheduler, callback):
        self._scheduler = scheduler
        self._callback = callback
        self._is_pending = False

    def __call__(self):
        self._is_pending = True
        self._scheduler.post_callback(self._run_if_pending)

    def cancel(self):
        self._is_pending = False

    def _run_if_pending(self):
        if self._is_pending:
            self._is_pending = False
            self._callback()


class ManualScheduler:
    """Runs work and callbacks on the calling thread, and only when a test asks for it."""

    def __init__(self):
        self.workers = deque()
        self._replies = deque()
        self._callbacks = deque()

    def run_in_thread(self, task, on_result, on_error):
        self.workers.append((task, on_result, on_error))

    def post_callback(self, callback):
        self._callbacks.append(callback)

    def debounce(self, callback, delay_ms):
        return ManualDelayedCall(self, callback)

    def throttle(self, callback, interval_ms):
        return ManualDelayedCall(self, callback)

    def run_workers(self):
        """Run the started workers, but leave their replies undelivered."""
        while self.workers:
            task, on_result, on_error = self.workers.popleft()
            try:
                self._replies.append((on_result, task()))
            except Exception as error:
                self._replies.append((on_error, error))

    def run_callbacks(self):
        while self._callbacks:
            self._callbacks.popleft()()

    def run_until_idle(self):
        while self.workers or self._replies or self._callbacks:
            self.run_workers()
            self.run_callbacks()
            if self._replies:
                deliver, reply = self._replies.popleft()
                deliver(reply)
