from fnmatch import fnmatch

import npe2
import tifffile
from support import vendor_files as files

from napari_srma.gui.layers.slide_layers import PATH_KEY
from napari_srma.gui.plugin.reader import get_reader, read_layers
from napari_srma.slides.discovery import READABLE_SUFFIXES, SLIDE_SUFFIXES

RGB = files.make_tissue(64, 96)


def test_manifest_lists_exactly_the_readable_slide_suffixes():
    readers = npe2.PluginManifest.from_distribution("napari-srma").contributions.readers
    patterns = [pattern for reader in readers for pattern in reader.filename_patterns]
    names = [f"a{suffix}" for suffix in SLIDE_SUFFIXES] + ["IM000001"]
    offered = [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
    assert offered == [f"a{suffix}" for suffix in READABLE_SUFFIXES] + ["IM000001"]


def test_reader_declines_what_it_cannot_open(tmp_path):
    files.write_dicom_level(tmp_path / "IM000001", [RGB])
    files.write_pages(tmp_path / "a.qptiff", [(RGB, 0.5, {})])
    tifffile.imwrite(tmp_path / "mask.tif", RGB[..., 0])
    tifffile.imwrite(tmp_path / "preview.vsi", RGB)
    (tmp_path / "notes.001").write_text("text")
    accepted = {path.name for path in tmp_path.iterdir() if get_reader(str(path))}
    assert accepted == {"IM000001", "a.qptiff"}


def test_each_scene_is_a_layer_with_the_first_on_top(tmp_path):
    images = [(RGB, 0.5, {}), (files.make_tissue(80, 70, 1), 0.5, {})]
    layers = read_layers(files.write_ome_tiff(tmp_path / "a.tif", images))
    paths = [options["metadata"][PATH_KEY] for _, options, _ in layers]
    assert paths == [tmp_path / "a.tif#scene-2", tmp_path / "a.tif#scene-1"]
