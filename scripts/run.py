"""Set up `.venv`, then run `napari-srma` with the given arguments."""

import subprocess
import sys

from environment import QT_PACKAGES, VENV_PYTHON, set_up_environment

set_up_environment("app", QT_PACKAGES)
sys.exit(subprocess.call([VENV_PYTHON, "-m", "napari_srma", *sys.argv[1:]]))
