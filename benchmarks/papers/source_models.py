"""The source models of the adaptation benchmark, each trained on one dataset."""

from pathlib import Path

from napari_srma import LocaliserSettings, Source, train_localiser

DATASET_MPP = {"pcam": 0.97, "ebhi": 1.2, "glas": 0.62}
SOURCE_METHODS = ["deepmil", "gradcampp", "tscam"]
MODEL_MPP = 1.5
_OPTIONS_BY_METHOD = {"tscam": {"steps": 500}}
_OPTIONS_BY_DATASET_AND_METHOD = {("pcam", "deepmil"): {"view_px": 64, "batch": 64}}


def train_source_model(
    output_directory: Path, dataset: str, method: str, selection: str = "b-cl"
) -> Path:
    """Train the model unless it exists, and return the path of its `selection` checkpoint."""
    # B-LOC needs masks, which PatchCamelyon lacks.
    selections = ["b-cl"] if dataset == "pcam" else ["b-cl", "b-loc"]
    model_paths = {
        name: output_directory / f"sources/{dataset}-{method}-{name}.safetensors"
        for name in selections
    }
    if not model_paths["b-cl"].exists():
        settings = LocaliserSettings.of(
            method,
            sources=[Source(folder=output_directory / dataset / "train", mpp=DATASET_MPP[dataset])],
            valid=output_directory / dataset / "valid",
            model_mpp=MODEL_MPP,
            select="b-cl",
            **_OPTIONS_BY_METHOD.get(method, {}),
            **_OPTIONS_BY_DATASET_AND_METHOD.get((dataset, method), {}),
        )
        other_paths = {name: model_paths[name] for name in selections[1:]}
        train_localiser(settings, model_paths["b-cl"], also=other_paths, overwrite=True)
    return model_paths[selection]
