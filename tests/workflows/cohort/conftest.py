import pytest
from support.builders import write_slide

from napari_srma.workflows.cohort import jobs


@pytest.fixture
def slides(tmp_path):
    for name, width in zip("abc", (128, 256, 384), strict=True):
        write_slide(tmp_path / f"slides/{name}.tiff", width)
    return tmp_path / "slides"


@pytest.fixture
def segmented_names(monkeypatch):
    """Record the names of the slides that are segmented, and not skipped."""
    names, segment = [], jobs.segment

    def record_and_segment(slide, *args, **kwargs):
        names.append(slide.name)
        return segment(slide, *args, **kwargs)

    monkeypatch.setattr(jobs, "segment", record_and_segment)
    return names
