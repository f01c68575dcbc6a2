import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import tifffile

from napari_srma import gui


def test_reader_does_not_import_torch(marker_slide_path):
    code = (
        "import sys; sys.modules['torch'] = None; "
        "from napari_srma.gui.plugin.reader import read_layers; read_layers(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", code, marker_slide_path]).returncode == 0


def test_launcher_imports_torch_before_qt_on_windows():
    source = (Path(gui.__file__).parent / "plugin/launch.py").read_text("utf-8")
    statements = [ast.unparse(node) for node in ast.parse(source).body]
    [torch_index] = [
        index
        for index, statement in enumerate(statements)
        if "win32" in statement and "import torch" in statement
    ]
    qt_imports = "import napari", "from napari", "from qt"
    assert not any(statement.startswith(qt_imports) for statement in statements[:torch_index])


def test_other_labels_layers_use_the_builtin_writer(viewer, tmp_path):
    viewer.add_labels(np.eye(4, dtype=np.uint8)).save(str(tmp_path / "other.tif"))
    assert (tifffile.imread(tmp_path / "other.tif") == np.eye(4)).all()


def test_sample_opens_in_the_current_tab(viewer, segment_panel, qtbot):
    [layer] = viewer.open_sample("napari-srma", "colorectal")
    assert "Pathology Atlas" in layer.name
    assert segment_panel.primary_button.isEnabled()
    qtbot.waitUntil(lambda: not segment_panel.primary_button.visibleRegion().isEmpty())
