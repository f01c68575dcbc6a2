"""`scripts/environment.py`, with every subprocess replaced by a stub."""

import importlib.util
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def machine():
    """The state of a Debian machine, and the commands that were run on it."""
    return SimpleNamespace(
        user_id=1000, has_terminal=True, driver=None, pip_config="", uv_status=0, commands=[]
    )


@pytest.fixture
def environment(machine, tmp_path):
    path = Path(__file__).parents[1] / "scripts" / "environment.py"
    spec = importlib.util.spec_from_file_location("environment", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    def run_command(command, **_):
        line = " ".join(map(str, command))
        if "install" in command:
            machine.commands.append(line)
        if "-m uv" in line and machine.uv_status:
            raise subprocess.CalledProcessError(machine.uv_status, command)
        return SimpleNamespace(stdout=machine.pip_config if "config" in command else "")

    module.subprocess = SimpleNamespace(
        run=run_command, CalledProcessError=subprocess.CalledProcessError
    )
    module.sys = SimpleNamespace(
        platform="linux",
        version_info=(3, 15),
        stdin=SimpleNamespace(isatty=lambda: machine.has_terminal),
    )
    module.os = SimpleNamespace(name="posix", geteuid=lambda: machine.user_id)
    module.shutil = SimpleNamespace(which=lambda name: name)
    module.ctypes = SimpleNamespace(util=SimpleNamespace(find_library=lambda _: machine.driver))
    module.venv = SimpleNamespace(create=lambda *_, **__: None)
    module.VENV_DIRECTORY = tmp_path
    module._is_venv_current = lambda: False
    return module


@pytest.mark.parametrize(
    ("user_id", "has_terminal", "answer", "expected_programs"),
    [
        (1000, True, "Y", ["sudo"]),
        (1000, True, "", []),
        (1000, True, "no", []),
        (1000, False, "y", []),
        (0, False, "no", ["env"]),
    ],
)
def test_sudo_needs_confirmation(
    environment, machine, capsys, user_id, has_terminal, answer, expected_programs
):
    machine.user_id, machine.has_terminal = user_id, has_terminal
    environment.input = lambda _: answer
    environment.install_system_packages(["libgl1"])
    assert [command.split()[0] for command in machine.commands] == expected_programs
    assert ("sudo apt-get install libgl1" in capsys.readouterr().out) == (not expected_programs)


@pytest.mark.parametrize(
    ("state", "tries_cpu_build"),
    [
        ({}, True),
        ({"uv_status": 2}, True),
        ({"driver": "libcuda.so.1"}, False),
        ({"pip_config": "global.extra-index-url='file:///wheels'"}, False),
    ],
)
def test_cpu_torch_is_tried_before_the_project(environment, machine, state, tries_cpu_build):
    vars(machine).update(state, user_id=0)
    environment.set_up_environment("app", [])
    assert any("--torch-backend cpu" in line for line in machine.commands) == tries_cpu_build
    assert machine.commands[-1].endswith(".[app]")
