"""Regression tests for bugs known from similar tools that no other test module covers."""

import argparse
import json
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support.builders import (
    BACKGROUND_RGB,
    make_background,
    make_marker_image,
    make_texture,
    write_tiff,
)

from napari_srma import InputError, load_result, open_slide, segment
from napari_srma.io.annotations.reader import read_outlines
from napari_srma.models import external
from napari_srma.slides.tissue_detection import detect_tissue


def test_non_ascii_paths_work_and_all_files_are_closed(run_cli, tmp_path, dark_model):
    directory = tmp_path / "Müller 病理 [1]"
    directory.mkdir()
    slide = write_tiff(directory / "a.b.svs", make_marker_image())
    result = run_cli(
        "segment", directory, "--out", directory / "é", "--model", dark_model, "--measure"
    )
    assert result.status == 0, result.err
    assert load_result(directory / "é/a.b").record.slide == slide.name
    # Windows can neither move nor delete an open file.
    assert not [
        file for file in psutil.Process().open_files() if Path(file.path).is_relative_to(tmp_path)
    ]


def test_faded_tissue_is_detected():
    rgb = make_background(800, 800)
    rgb[200:600, 200:600] = 0.3 * make_texture(400, 400) + 0.7 * np.array(BACKGROUND_RGB)
    slide = open_slide(rgb, 2)
    mask = detect_tissue(slide, slide.grid(16)).mask
    assert (mask[25:75, 25:75].all(), mask[:15].any()) == (True, False)


def test_checkpoint_with_argparse_namespace_loads(tmp_path):
    weights = {"encoder_q.fc.3.weight": torch.zeros(9, 128)}
    torch.save({"args": argparse.Namespace(lr=1), "model_state_dict": weights}, tmp_path / "m.pth")
    assert len(external.read_spec(tmp_path / "m.pth").classes) == 9


def test_inputs_beyond_size_limits_are_rejected(tmp_path):
    self_intersecting = np.random.default_rng(0).uniform(0, 9000, (50_000, 2))
    angles = np.linspace(0, 2 * np.pi, 200_000)
    circle = 9000 * np.column_stack([np.cos(angles), np.sin(angles)])
    for name, points in {"scribble": self_intersecting, "circle": circle}.items():
        (tmp_path / name).write_text(
            json.dumps({"type": "Polygon", "coordinates": [points.tolist()]})
        )
    with pytest.raises(InputError, match="crosses itself too often"):
        read_outlines(tmp_path / "scribble")
    assert read_outlines(tmp_path / "circle").merge_regions().area == pytest.approx(
        np.pi * 9000**2, rel=1e-4
    )
    with pytest.raises(InputError, match="limit of 1,000,000"):
        open_slide(np.broadcast_to(np.uint8(200), (100, 2_000_000, 3)))
    with pytest.raises(InputError, match="would cover more than"):
        segment(np.broadcast_to(np.uint8(200), (200_000, 200_000, 3)), mpp=1)
