"""The guard with the bundled model, on real tissue."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.builders import make_texture, paint_labels, save_images, write_tiff

from napari_srma import Progress, Study, segment, teach
from napari_srma.models.review import Finding, ModelReview
from napari_srma.models.serialization import load_model
from napari_srma.training.refit import classify_features, get_classifier_parameters
from napari_srma.workflows import adapt as adapt_module
from napari_srma.workflows.guard.samples import join_squares, load_reference_tissue, sample_study
from napari_srma.workflows.guard.saving import save_guarded_model


def write_carcinoma(path, start):
    return write_tiff(path, join_squares(load_reference_tissue().images[start : start + 9]), 1.6)


def test_harmful_strokes_change_only_their_own_slide(tmp_path):
    study = Study(tmp_path / "study")
    paths = [write_carcinoma(tmp_path / f"case-{start}.tiff", start) for start in (0, 9, 30)]
    for row in study.add_slides(paths):
        study.save_map(row.slide_id, segment(row.path, allow_unsuitable=True))
    paths[2].unlink()
    samples, [note] = sample_study(study, 1.6, (), Progress())
    assert (len(samples), note.split()[0]) == (2, "case-30.tiff")
    result = segment(paths[0], keep_features=True, allow_unsuitable=True)
    refit = teach(paint_labels(result, np.s_[4:32], 8), study=study)
    assert (refit.result.predicted[4:32] == 8).mean() > 0.5
    assert "1 of your slides" in refit.review.checked_tissue
    assert refit.outcome.startswith("This fit is for this slide only.")
    assert "normal mucosa from" in refit.changes.classes

    with pytest.warns(UserWarning, match="only the safe part"):
        refit.save_model(tmp_path / "safe.safetensors")
    refit.save_model(tmp_path / "full.safetensors", keep_anyway=True)
    assert (tmp_path / "full.safetensors").read_bytes() == refit.model_bytes
    assert b"case-" not in refit.model_bytes
    other = segment(paths[1], keep_features=True, allow_unsuitable=True).features
    features, _ = other.select_features(other.tissue_mask)
    original, safe, full = (
        np.mean(classify_features(get_classifier_parameters(model.network, 10), features) == 0)
        for model in map(load_model, ["colorectal", *sorted(tmp_path.glob("*.safetensors"))[::-1]])
    )
    assert full < 0.95 * original < safe


def test_network_that_confuses_two_classes_is_held_back(tmp_path):
    original, path = load_model("colorectal"), tmp_path / "new.safetensors"
    network = copy.deepcopy(original.network)
    with torch.no_grad():
        for parameter in network.classifier.parameters():
            parameter[[3, 4]] = parameter[[4, 3]]
    earlier_path = tmp_path / "new.held-back.safetensors"
    earlier_path.write_bytes(b"earlier")
    review = save_guarded_model(
        original,
        replace(original, network=network),
        path,
        device=torch.device("cpu"),
        progress=Progress(),
    )
    assert "mistakes it for lymphocytes" in review.summary
    assert load_model(path).network.classifier.bias.equal(original.network.classifier.bias)
    assert load_model(review.held_back_path).network.classifier.bias.equal(network.classifier.bias)
    assert earlier_path.read_bytes() == b"earlier"


def prepare_accepted_adaptation(tmp_path, monkeypatch):
    """Write target patches, and make every checkpoint pass the label-free selection."""
    compute_scores = adapt_module.LabelFreeEvaluator.compute_scores
    monkeypatch.setattr(
        adapt_module.LabelFreeEvaluator,
        "compute_scores",
        lambda self, **keywords: compute_scores(self, **keywords) | {"merit": 1, "fault": None},
    )
    save_images(tmp_path / "patches", [make_texture(64, 64)])


@pytest.mark.parametrize("options", [[], ["--keep-anyway"]])
def test_adapt_holds_back_a_harmful_checkpoint(run_cli, dark_model, tmp_path, monkeypatch, options):
    review = ModelReview(harms=[Finding(location="case 7", text="tumour falls", is_on_slide=True)])
    monkeypatch.setattr(adapt_module, "review_model", lambda *_, **__: review)
    prepare_accepted_adaptation(tmp_path, monkeypatch)
    path = tmp_path / "new.safetensors"
    run = run_cli("adapt", dark_model, tmp_path / "patches", "--out", path, "--steps", 1, *options)
    assert "Do not keep the new model. On case 7, tumour falls." in run.out
    assert (tmp_path / "new.held-back.safetensors").exists() == (not options)
    entry = load_model(path).spec.history[-1]
    assert (entry["kept"]["step"], "case 7" in json.dumps(entry)) == (len(options), False)


def test_adapt_scales_a_harmful_update_down(dark_model, tmp_path, monkeypatch):
    reviews = [ModelReview(harms=[Finding(location="", text="tumour falls")]), ModelReview()]
    candidates = []

    def record_candidate(original, candidate, **_):
        candidates.append(candidate)
        return reviews[len(candidates) - 1]

    monkeypatch.setattr(adapt_module, "review_model", record_candidate)
    prepare_accepted_adaptation(tmp_path, monkeypatch)
    options = {"method": "shot", "steps": 2, "learning_rate": 0.1}
    result = adapt_module.adapt(
        dark_model, tmp_path / "patches", tmp_path / "new.safetensors", **options
    )
    start, full, kept = (
        model.network.conv1.weight
        for model in (load_model(dark_model), candidates[0], result.model)
    )
    assert (full - start).abs().max() > 0.02
    torch.testing.assert_close(kept, start.lerp(full, 0.75), atol=2e-3, rtol=2e-3)
    assert result.is_changed and result.review.held_back_path is None
