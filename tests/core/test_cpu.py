import os
import sys
import threading

import pytest

from napari_srma.core.cpu import run_at_low_priority


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a priority for each thread")
def test_low_priority_applies_only_to_the_called_function():
    def get_niceness():
        return os.getpriority(os.PRIO_PROCESS, threading.get_native_id())

    niceness = get_niceness()
    assert run_at_low_priority(get_niceness) == 19
    assert get_niceness() == niceness
