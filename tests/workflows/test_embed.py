import cv2
import numpy as np
import pytest
from PIL import Image
from support.builders import make_background, make_stripes, make_texture, save_images, write_tiff
from support.external_models import write_timm_directory

from napari_srma import embed


@pytest.fixture
def slide(tmp_path):
    """Blotches on the left and stripes on the right, over glass, at 1.6 µm/px."""
    rgb = make_background(448, 640)
    rgb[:256] = np.hstack([make_texture(256, 320), make_stripes(256, 320)])
    return write_tiff(tmp_path / "slide.tiff", rgb, 1.6)


@pytest.fixture
def source(tmp_path):
    save_images(tmp_path / "source/TUM", [make_texture(96, 96, seed) for seed in range(1, 9)])
    save_images(tmp_path / "source/MUS", [make_stripes(96 + index, 96) for index in range(6)])
    return tmp_path / "source"


def test_nearest_patches_and_similarity_match_the_texture(slide, source):
    embedding = embed(slide, source=source, source_mpp=1.6, points=12)
    assert embedding.plot.shape == (24, 2)
    assert sorted(embedding.source.labels) == ["MUS"] * 6 + ["TUM"] * 6
    assert embedding.get_tile_centre(embedding.find_row_index(100, 130)) == pytest.approx(
        (112, 144)
    )
    assert [embedding.find_row_index(*point) for point in [(100, 440), (-5, 100), (100, 999)]] == [
        None
    ] * 3
    for x, label, columns in [(150, "TUM", slice(1, 9)), (500, "MUS", slice(11, 19))]:
        vector = embedding.slide.vectors[embedding.find_row_index(x, 100)]
        assert set(embedding.source.labels[embedding.find_nearest_sources(vector, 5)]) == {label}
        similarity_map = embedding.similarity(vector)
        assert similarity_map[:, columns].sum() > 0.8 * similarity_map.sum()


def test_patch_classifier_and_model_without_atlas_are_embedded(slide, source, tmp_path, dark_model):
    write_timm_directory(tmp_path / "m")
    embedding = embed(slide, model=tmp_path / "m", source=source, points=10)
    assert (embedding.grid.cell_um, embedding.novelty, len(embedding.thumbnails)) == (56, None, 10)
    without_atlas = embed(slide, model=dark_model, points=10)
    assert (
        without_atlas.novel_fraction,
        len(without_atlas.source.vectors),
        len(without_atlas.plot),
    ) == (None, 0, 10)


@pytest.mark.parametrize("model", ["colorectal", "colorectal-srma"])
def test_bundled_model_marks_blurred_tissue_as_novel(unpack_dataset, model):
    mucosa = sorted((unpack_dataset("kather19_sample") / "NORM").iterdir())[:16]
    rows = np.array([np.asarray(Image.open(path)) for path in mucosa]).reshape(4, 4, 224, 224, 3)
    tissue = np.concatenate(np.concatenate(rows, 1), 1)
    out_of_focus = cv2.GaussianBlur(tissue, (0, 0), 14)
    novelty = embed(np.hstack([tissue, out_of_focus]), model=model, mpp=0.5, points=10).novelty > 1
    assert novelty[:, :7].mean() < 0.1
    assert novelty[:, -7:].mean() > 0.5
