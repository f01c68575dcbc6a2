from support.session import open_blank_slide

from napari_srma.gui.panels.explore.controller import ExploreController


def test_embedding_of_an_inactive_slide_is_dropped(session, scheduler, monkeypatch):
    monkeypatch.setattr("napari_srma.workflows.embed.embed", lambda slide, model, **_: model)
    open_blank_slide(session)
    controller = ExploreController(session)
    controller.start_job(["original", "adapted"])
    scheduler.run_until_idle()
    assert controller.embeddings == ["original", "adapted"]
    controller.start_job(["original"])
    scheduler.run_workers()
    open_blank_slide(session, shade=200)
    scheduler.run_until_idle()
    assert controller.embeddings == []
