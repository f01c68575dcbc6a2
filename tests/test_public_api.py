import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import napari_srma
from napari_srma.workflows.settings import CamSettings, EmbedSettings, SegmentSettings

SETTINGS_BY_FUNCTION = {
    "segment": SegmentSettings,
    "cohort": SegmentSettings,
    "cam": CamSettings,
    "embed": EmbedSettings,
}


def test_type_checkers_see_the_objects_that_are_exported():
    tree = ast.parse(Path(napari_srma.__file__).read_text("utf-8"))
    [type_checking_block] = [node for node in tree.body if isinstance(node, ast.If)]
    typed_modules = {
        alias.asname: node.module for node in type_checking_block.body for alias in node.names
    }
    assert typed_modules == {
        name: getattr(napari_srma, name).__module__ for name in napari_srma.__all__
    }
    # A module `__getattr__` that type checkers can see would make every misspelt name valid.
    assert not [node for node in tree.body if isinstance(node, ast.FunctionDef)]


@pytest.mark.parametrize(("name", "settings_type"), SETTINGS_BY_FUNCTION.items())
def test_every_setting_is_a_keyword_with_the_same_default(name, settings_type):
    parameters = inspect.signature(getattr(napari_srma, name)).parameters
    defaults = dict(settings_type())
    assert {key: parameters[key].default for key in defaults} == defaults
    assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values())


def test_invalid_or_unknown_option_is_named_in_the_error(marker_slide_path):
    with pytest.raises(napari_srma.InputError, match="tile_px"):
        napari_srma.segment(marker_slide_path, tile_px=1)
    with pytest.raises(TypeError, match="smoothing"):
        napari_srma.segment(marker_slide_path, smoothing=False)


def test_importing_the_package_imports_no_submodule():
    code = "import sys, napari_srma; assert not any('napari_srma.' in name for name in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
