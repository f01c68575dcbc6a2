"""Set up `.venv`, then run pytest with the given arguments, under Xvfb if it is installed."""

import os
import shutil
import subprocess
import sys

from environment import REPOSITORY_ROOT, VENV_PYTHON, set_up_test_environment

set_up_test_environment()
# Most tests use one core, so two single-threaded processes are faster than one with two threads.
command = [VENV_PYTHON, "-m", "pytest", "-n", "2", "--dist", "loadgroup", *sys.argv[1:]]
if shutil.which("xvfb-run"):
    command = ["xvfb-run", "-a", "-s", "-screen 0 1600x1000x24", *command]
sys.exit(subprocess.call(command, cwd=REPOSITORY_ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}))
