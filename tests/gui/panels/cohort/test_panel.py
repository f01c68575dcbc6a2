from support.gui import open_panel, run_panel, wait_for_job, wait_until
from support.review import write_slides

from napari_srma.gui.window.docks import dock_panels


def test_run_fills_the_slide_list_whose_rows_open(viewer, qtbot, tmp_path, dark_model):
    slide_directory = write_slides(tmp_path / "slides", count=2)
    (slide_directory / "c.tiff").write_bytes(b"no")
    dock_panels(viewer)
    panel, slides = open_panel(viewer, "Cohort"), open_panel(viewer, "Slides")
    assert panel.primary_button.text() == "Choose the slides first"
    panel.slides_edit.value, panel.output_edit.value = slide_directory, tmp_path / "out"
    panel.model_selector.select_model(dark_model)
    assert run_panel(qtbot, panel).startswith("2 done, 1 failed")
    model = slides.model

    def get_statuses():
        return [model.index(row_index, 1).data() for row_index in range(model.rowCount())]

    wait_until(qtbot, lambda: get_statuses() == ["Done", "Done", "Failed"])
    assert model.index(0, 3).data() == "no tumour"
    for row_index, name in enumerate(["a.tiff", "b.tiff"]):
        slides.table.clicked.emit(model.index(row_index, 0))
        wait_for_job(qtbot, slides.open_job_bar)
        assert [viewer.layers[0].name, viewer.layers[-1].name] == [name, f"dark map: {name}"]
        assert len(viewer.layers) == 3
    slides.table.clicked.emit(model.index(2, 0))
    assert "c.tiff" in wait_for_job(qtbot, slides.open_job_bar)
    assert not viewer.layers

    for directory, expected in ((None, None), (tmp_path / "out", slide_directory)):
        slides.slide_list.open_study(directory)
        wait_for_job(qtbot, slides.job_bar)
        assert panel.slides_edit.path == expected
    assert panel.model_selector.model == str(dark_model)
