"""Create `.venv`, and install system libraries on Debian and Ubuntu. Standard library only.

Run as a script, as CI does, it sets up the environment of the tests, and calls `sudo` unasked.
"""

import ctypes.util
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
VENV_DIRECTORY = REPOSITORY_ROOT / ".venv"
VENV_PYTHON = VENV_DIRECTORY / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

QT_PACKAGES = [
    "fonts-dejavu-core", "libdbus-1-3", "libegl1", "libfontconfig1", "libgl1", "libgl1-mesa-dri",
    "libglib2.0-bin", "libglx-mesa0", "libxcb-cursor0", "libxcb-icccm4", "libxcb-image0",
    "libxcb-keysyms1", "libxcb-randr0", "libxcb-render-util0", "libxcb-shape0", "libxcb-xfixes0",
    "libxcb-xinerama0", "libxkbcommon-x11-0",
]  # fmt: skip
VIRTUAL_DISPLAY_PACKAGES = ["xauth", "xvfb"]

_PIP_COMMAND = [VENV_PYTHON, "-m", "pip"]


def _is_installed(package: str) -> bool:
    query = ["dpkg-query", "--show", "--showformat=${Status}", package]
    return "ok installed" in subprocess.run(query, capture_output=True, text=True).stdout


def _ask_confirmation(question: str) -> bool:
    """Return whether the user answers yes. Without a terminal the answer is no."""
    if not sys.stdin.isatty():
        return False
    try:
        return input(f"{question} [y/N] ").strip().lower() in {"y", "yes"}
    except EOFError:
        return False


def install_system_packages(packages: list[str], *, asks_before_sudo: bool = True) -> None:
    """Install those of `packages` that are missing."""
    if not shutil.which("apt-get"):
        return
    if not importlib.util.find_spec("ensurepip"):
        packages = [*packages, "python3-venv"]
    missing_packages = [package for package in packages if not _is_installed(package)]
    if not missing_packages:
        return
    print("Missing system packages:", *missing_packages, flush=True)
    apt_command = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get"]
    if os.geteuid() != 0:
        if asks_before_sudo and not _ask_confirmation("Install them with sudo apt-get?"):
            command = shlex.join(["sudo", "apt-get", "install", *missing_packages])
            print(f"Continuing without them. If the window does not open, run: {command}")
            return
        apt_command.insert(0, "sudo")
    subprocess.run([*apt_command, "update", "-qq"], check=True)
    subprocess.run(
        [*apt_command, "install", "-qqy", "--no-install-recommends", *missing_packages], check=True
    )


def _is_venv_current() -> bool:
    """Return whether `.venv` exists and has this interpreter's minor version."""
    version_line = f"version = {sys.version_info.major}.{sys.version_info.minor}."
    return VENV_PYTHON.exists() and version_line in (VENV_DIRECTORY / "pyvenv.cfg").read_text()


def _has_custom_index() -> bool:
    query = [*_PIP_COMMAND, "config", "list"]
    configuration = subprocess.run(query, capture_output=True, text=True).stdout
    return "index-url=" in configuration or "no-index=" in configuration


def install_cpu_torch() -> None:
    """Install torch's CPU build where the default build's CUDA libraries would be unusable.

    Only Linux's default build has them. uv ignores pip's configuration, so it is not used where
    that names an index. After a failure, pip installs the default build with the project.
    """
    if sys.platform != "linux" or ctypes.util.find_library("cuda") or _has_custom_index():
        return
    print("No NVIDIA driver was found. Installing torch's CPU build.", flush=True)
    uv_command = [VENV_PYTHON, "-m", "uv", "pip", "install", "--python", VENV_PYTHON]
    options = ["--quiet", "--compile-bytecode", "--no-build", "--torch-backend", "cpu"]
    try:
        subprocess.run([*_PIP_COMMAND, "install", "--quiet", "uv"], check=True)
        subprocess.run([*uv_command, *options, "torch", "torchvision"], check=True)
    except subprocess.CalledProcessError:
        print("The CPU build is unavailable. Installing the default build instead.", flush=True)


def set_up_environment(extras: str, system_packages: list[str]) -> None:
    """Install `system_packages`, and the project with `extras` if pyproject.toml has changed."""
    if sys.version_info < (3, 15):
        sys.exit("napari-srma needs Python 3.15 or newer.")
    install_system_packages(system_packages)
    project_digest = hashlib.sha256((REPOSITORY_ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp_path = VENV_DIRECTORY / f"installed-{extras}"
    if stamp_path.exists() and stamp_path.read_text() == project_digest:
        return
    print("Installing into .venv; the first time takes some minutes.", flush=True)
    if not _is_venv_current():
        venv.create(VENV_DIRECTORY, clear=True, with_pip=True, symlinks=os.name != "nt")
        install_cpu_torch()
    subprocess.run(
        [*_PIP_COMMAND, "install", "--prefer-binary", "-qe", f".[{extras}]"],
        cwd=REPOSITORY_ROOT,
        check=True,
    )
    stamp_path.write_text(project_digest)


def set_up_test_environment() -> None:
    set_up_environment("app,dev", QT_PACKAGES + VIRTUAL_DISPLAY_PACKAGES)


if __name__ == "__main__":
    install_system_packages(QT_PACKAGES + VIRTUAL_DISPLAY_PACKAGES, asks_before_sudo=False)
    set_up_test_environment()
