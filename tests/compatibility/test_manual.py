"""The names that the 0.4.0 manual shows still exist, and its examples run unchanged."""

import dataclasses
import inspect
import json
import re
import shlex
import shutil
import typing
from operator import attrgetter
from pathlib import Path

import huggingface_hub
import pytest
import shapely
import torch
from support.builders import (
    make_background,
    make_texture,
    make_tinted_texture,
    save_images,
    write_tiff,
)
from support.external_models import write_timm_directory
from torch import nn
from typer.main import get_group

import napari_srma
from napari_srma.cli.main import app
from napari_srma.models.networks.backbones import create_timm_model

MANUAL_TEXT = Path(__file__).with_name("manual_0_4_0.md").read_text("utf-8")
PYTHON_EXAMPLES = re.findall(r"```python\n(.*?)```", MANUAL_TEXT, re.DOTALL)
COMMAND_EXAMPLES = re.findall(
    r"^(?:napari-srma|accelerate .* -m napari_srma) (.*)",
    MANUAL_TEXT.replace("\\\n", ""),
    re.MULTILINE,
)
# These take minutes, or need a display, a scheduler or an adapted model, so they are only parsed.
PARSE_ONLY_PATTERN = re.compile(r"^(demo|adapt|train)\b|--scheduler|--model ours")

FUNCTION_PARAMETERS = {
    "open_slide": "source mpp",
    "segment": "slide out * region overwrite progress model mpp device smooth tile_px stride "
    "model_mpp keep_features",
    "cam": "slide out * region overwrite progress models target threshold mpp model_mpp device "
    "tile_px",
    "save_heatmaps": "heatmaps folder slide * threshold overwrite",
    "save_result": "result folder slide * overwrite",
    "export": "result path * overwrite uncropped",
    "evaluate": "result truth * name progress matches mask_codes target origin "
    "unannotated_negative complex_stroma",
    "export_scores": "evaluations path * overwrite",
    "measure": "result * bed macrodissection regions field progress field_mm margin_um gap_um "
    "stroma_high least_counted lymphocytes_are_stroma",
    "export_measurement": "measurement path slide * overwrite",
    "teach": "result slide * model device progress",
    "cohort": "slides out * measure heatmaps truth scoring region overwrite workers scheduler "
    "progress on_slide model mpp device smooth tile_px stride model_mpp",
    "adapt": "model targets out * also overwrite progress watch method minutes steps select valid "
    "mpp device seed reviews learning_rate optimiser entropy_weight diversity_weight label_weight "
    "anchor_weight contrast_weight smoothing temperature kept_share spread ramp",
    "keep_model": "file name",
    "add_model": "model name * mpp",
    "embed": "slide * region progress model source source_mpp points seed mpp device stride "
    "model_mpp",
    "validate": "dataset progress * model mpp device model_mpp",
    "train_supervised": "settings out",
    "train_srma": "settings targets out * tests overwrite progress watch",
    "train_localiser": "settings out * also",
    # The manual shows these positionally, as `folder`, `target` and `callback`. These are the
    # names that 0.4.0 accepted.
    "load_result": "path",
    "Unlabelled": "images mpp",
    "Progress": "on_change",
}
RESULT_ATTRIBUTES = {
    "adapt": "model is_changed outcome shares reviews",
    "train_srma": "model notes scores",
    "cohort": "outcomes failed scores",
    "teach": "result save_model",
    "measure": "figures masks",
    "embed": "slide source plot grid novelty similarity",
}
# A recipe may set any field.
RECIPE_FIELDS = {
    "Source": "folder mpp shares outside_mask labelled_centre density zoom background foreground",
    "TrainSettings": "sources classes learning_rate seed device model_mpp patch_um blocks "
    "pretrained steps batch mosaic_px",
    "LocaliserSettings": "sources classes learning_rate seed device method backbone gated "
    "pretrained seeds_from seeds valid select model_mpp image_px views view_px batch steps epochs "
    "optimiser head_boost spread train_attention dropout",
    "SrmaSettings": "sources classes learning_rate seed device method merge minutes pretrained "
    "blocks tile_px tile_mpp target_tiles slide_tiles ratios least_area stain_jitter label_weight "
    "in_domain cross_domain easy_to_hard step_width step_height temperature momentum queue batch "
    "steps epochs optimiser head_boost labels runs linear_epochs linear_views linear_scaling "
    "dense_steps",
}
TRAINING_OPTIONS = "out mpp recipe steps pretrained seed device overwrite"
COMMAND_OPTIONS = {
    "view": "mpp",
    "demo": "",
    "info": "mpp json",
    "segment": "out model mpp roi device no-smooth stride model-mpp measure heatmap truth classes "
    "unannotated-negative workers scheduler overwrite",
    "cam": "out model class threshold mpp model-mpp roi device workers scheduler overwrite",
    "evaluate": "truth classes match mask-codes class origin unannotated-negative complex-stroma "
    "out overwrite json",
    "measure": "slide bed macrodissection regions field field-mm margin-um gap-um stroma-high "
    "least-counted lymphocytes-are-stroma out overwrite json",
    "adapt": "out method minutes steps select valid mpp learning-rate seed device overwrite json",
    "validate": "mpp model-mpp device json",
    "train supervised": f"{TRAINING_OPTIONS} model-mpp learning-rate",
    "train srma": f"{TRAINING_OPTIONS} source target preset method target-mpp test merge labels "
    "runs ratios in-domain cross-domain minutes dense-steps json",
    **{
        f"train {method}": f"{TRAINING_OPTIONS} preset valid select model-mpp backbone gated "
        "seeds-from epochs learning-rate"
        for method in ("deepmil", "gradcampp", "tscam", "pixelcam", "unet")
    },
}


def find_command(arguments):
    """Return the command that `arguments` start with, and the remaining arguments."""
    command = get_group(app)
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command, arguments


def list_keyword_names(parameters):
    """Return the parameters' names, with `**options: Unpack[TypedDict]` expanded to its keys."""
    names = set()
    for parameter in parameters:
        if parameter.kind is parameter.VAR_KEYWORD:
            [options_type] = typing.get_args(parameter.annotation)
            names |= options_type.__optional_keys__
        else:
            names.add(parameter.name)
    return names


def write_srma_checkpoint(path):
    network = create_timm_model("resnet18")
    network.fc = nn.Sequential(
        nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 128), nn.Linear(128, 9)
    )
    network.fc[3].bias.data[0] = 100  # Random weights could predict glass everywhere.
    weights = {f"encoder_q.{name}": tensor for name, tensor in network.state_dict().items()}
    torch.save({"model_state_dict": weights}, path)


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Change to a directory that holds the input files that the examples name."""
    monkeypatch.chdir(tmp_path)
    rgb = make_background(512, 512)
    rgb[64:448, 64:448] = make_tinted_texture(384, 384)
    write_tiff("slide.svs", rgb, mpp=0.5, description="Aperio Image Library|MPP = 0.5")
    regions = {"Tumor": shapely.box(64, 64, 256, 448), "Stroma": shapely.box(256, 64, 448, 448)}
    features = [
        {"geometry": region.__geo_interface__, "properties": {"classification": {"name": name}}}
        for name, region in regions.items()
    ]
    Path("annotations.geojson").write_text(json.dumps({"features": features}))
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in regions["Tumor"].exterior.coords)
    Path("truth.xml").write_text(
        '<Annotations><Annotation Id="1" Name="Layer 1"><Regions><Region Id="1" Type="0">'
        f"<Vertices>{vertices}</Vertices></Region></Regions></Annotation></Annotations>"
    )
    for source, destination in (
        ("slide.svs", "slides/a.svs"),
        ("annotations.geojson", "annotations/a.geojson"),
    ):
        Path(destination).parent.mkdir()
        shutil.copy(source, destination)
    for seed, label in enumerate(["TUM", "STR"]):
        save_images(Path("patches", label), [make_texture(224, 224, seed)])


@pytest.mark.parametrize("name", FUNCTION_PARAMETERS)
def test_function_keeps_its_parameters(name):
    positional_names, _, keyword_names = FUNCTION_PARAMETERS[name].partition("*")
    expected_order = positional_names.split()
    parameters = inspect.signature(getattr(napari_srma, name)).parameters.values()
    order = [
        parameter.name
        for parameter in parameters
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    assert order[: len(expected_order)] == expected_order
    assert set(keyword_names.split()) <= list_keyword_names(parameters)


@pytest.mark.parametrize("name", RESULT_ATTRIBUTES)
def test_result_type_keeps_its_attributes(name):
    result_type = inspect.signature(getattr(napari_srma, name)).return_annotation
    attributes = {*dir(result_type), *(field.name for field in dataclasses.fields(result_type))}
    assert set(RESULT_ATTRIBUTES[name].split()) <= attributes


@pytest.mark.parametrize("name", RECIPE_FIELDS)
def test_recipe_keeps_its_fields(name):
    assert set(RECIPE_FIELDS[name].split()) <= set(getattr(napari_srma, name).model_fields)


@pytest.mark.parametrize("name", COMMAND_OPTIONS)
def test_command_keeps_its_options(name):
    command, _ = find_command(name.split())
    options = {
        option
        for parameter in command.params
        for option in parameter.opts + parameter.secondary_opts
    }
    assert {f"--{option}" for option in COMMAND_OPTIONS[name].split()} <= options


def test_settings_constructors_accept_documented_arguments(tmp_path):
    sources = [napari_srma.Source(folder=tmp_path, mpp=0.5)]
    assert napari_srma.TrainSettings(sources=sources).sources[0].mpp == 0.5
    for preset in ("quick", "paper"):
        assert napari_srma.SrmaSettings.of(preset=preset, sources=sources).method == "srma"
        settings = napari_srma.LocaliserSettings.of(
            method="pixelcam", preset=preset, sources=sources, valid=tmp_path
        )
        assert settings.valid == tmp_path


@pytest.mark.usefixtures("example_directory")
def test_objects_keep_their_attributes():
    reports = []
    progress = napari_srma.Progress(reports.append)
    with napari_srma.open_slide("slide.svs") as slide:
        assert slide.read(slide.grid(16)).shape == (16, 16, 3)
        [heatmap] = napari_srma.cam(slide, progress=progress)
        embedding = napari_srma.embed(slide, points=5)
    attrgetter("stage", "fraction", "time_left")(reports[-1])
    assert heatmap.scores.grid.shape == heatmap.values.shape
    assert heatmap.difference(other=heatmap) is not None
    assert embedding.source.vectors.shape[1] == embedding.slide.vectors.shape[1]
    assert embedding.similarity(vector=embedding.slide.vectors[0]).shape == embedding.grid.shape
    progress.cancel()
    with pytest.raises(napari_srma.Cancelled):
        napari_srma.segment("slide.svs", progress=progress)
    assert issubclass(napari_srma.ResultExistsError, napari_srma.InputError)


@pytest.mark.usefixtures("example_directory")
@pytest.mark.parametrize("example", PYTHON_EXAMPLES, ids=["readme", "reference"])
def test_python_example_runs(example):
    exec(example, {})


@pytest.mark.usefixtures("example_directory")
@pytest.mark.parametrize(
    "example", [example for example in COMMAND_EXAMPLES if not PARSE_ONLY_PATTERN.search(example)]
)
def test_command_example_runs(example, run_cli, monkeypatch):
    if "results/slide" in example:
        napari_srma.segment("slide.svs", "results/slide")
    if ".pth" in example:
        write_srma_checkpoint("best_model_srma_cls_k19.pth")
    if "hf-hub:" in example:
        hub_directory = Path("hub").absolute()
        inputs = {"input_size": [3, 224, 224], "mean": [0, 0, 0], "std": [1, 1, 1]}
        write_timm_directory(hub_directory, pretrained_cfg=inputs)
        monkeypatch.setattr(
            huggingface_hub,
            "hf_hub_download",
            lambda _, filename, revision: str(hub_directory / filename),
        )
    completed = run_cli(*shlex.split(example))
    assert completed.status == 0, completed.err


@pytest.mark.parametrize(
    "example", [example for example in COMMAND_EXAMPLES if PARSE_ONLY_PATTERN.search(example)]
)
def test_long_running_command_example_parses(example):
    command, arguments = find_command(shlex.split(example))
    assert not command.make_context("napari-srma", arguments).args
