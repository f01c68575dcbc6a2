"""Fuzz tests: a reader returns a usable result or raises `InputError`, whatever the mutation."""

import json
from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from support.builders import make_segmentation, make_texture

from napari_srma import InputError, evaluate, load_result, measure, save_result, segment
from napari_srma.models.spec import METADATA_KEY, read_spec

FUZZ_SETTINGS = settings(max_examples=150)
SQUARE = [[0, 0], [90, 0], [90, 90], [0, 90], [0, 0]]
GEOJSON = {
    "features": [
        {
            "geometry": {"type": "MultiPolygon", "coordinates": [[SQUARE]]},
            "properties": {"classification": {"name": "Tumor"}, "childObjects": []},
        }
    ]
}
POINTS = "".join(
    f'<Coordinate Order="{order}" X="{x}" Y="{y}"/>' for order, (x, y) in enumerate(SQUARE)
)
VERTICES = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in SQUARE)
XML_DOCUMENTS = [
    '<ASAP_Annotations><Annotations><Annotation Type="Polygon" PartOfGroup="tumor"><Coordinates>'
    f"{POINTS}</Coordinates></Annotation></Annotations></ASAP_Annotations>",
    '<Annotations><Annotation Name="tumor"><Regions><Region Type="0" NegativeROA="0"><Vertices>'
    f"{VERTICES}</Vertices></Region></Regions></Annotation></Annotations>",
]
EDGE_CASE_VALUES = [
    None,
    True,
    0,
    -1,
    2,
    1e-9,
    1e300,
    10**30,
    float("nan"),
    "",
    "x",
    "../x",
    [],
    {},
    [[]],
    [0, 0],
]


def mutate_document(data, document):
    """Replace one value of `document`, at any depth, with one of `EDGE_CASE_VALUES`."""
    if isinstance(document, dict | list) and document and data.draw(st.integers(0, 5)):
        keys = list(document) if isinstance(document, dict) else range(len(document))
        copy, key = document.copy(), data.draw(st.sampled_from(keys))
        copy[key] = mutate_document(data, document[key])
        return copy
    return data.draw(st.sampled_from(EDGE_CASE_VALUES))


def splice_bytes(data, content):
    start = data.draw(st.integers(0, len(content)))
    insertion = data.draw(
        st.sampled_from([b"", b"-", b"1e999", b"nan", b"\xff\0", b"<", b'"', b"9" * 12])
    )
    return content[:start] + insertion + content[start + data.draw(st.integers(0, 12)) :]


@pytest.fixture(scope="module")
def fuzz_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def compute_accuracy(path):
    return evaluate(make_segmentation(np.ones((8, 8))), path).pooled_scores.confusion.accuracy


def test_seed_documents_are_valid(fuzz_directory):
    for text in (json.dumps(GEOJSON), *XML_DOCUMENTS):
        (fuzz_directory / "seed").write_text(text)
        assert compute_accuracy(fuzz_directory / "seed") == 1


@FUZZ_SETTINGS
@given(st.data())
def test_mutated_geojson_is_read_or_rejected(fuzz_directory, data):
    (fuzz_directory / "a.json").write_text(json.dumps(mutate_document(data, GEOJSON)))
    with suppress(InputError):
        assert compute_accuracy(fuzz_directory / "a.json") == 1


@FUZZ_SETTINGS
@given(st.data(), st.sampled_from([json.dumps(GEOJSON), *XML_DOCUMENTS]))
def test_corrupt_annotation_file_is_read_or_rejected(fuzz_directory, data, text):
    (fuzz_directory / "a").write_bytes(splice_bytes(data, text.encode()))
    with suppress(InputError):
        assert compute_accuracy(fuzz_directory / "a") == 1


@FUZZ_SETTINGS
@given(st.data())
def test_mutated_model_spec_is_read_or_rejected(fuzz_directory, dark_model, data):
    spec = json.dumps(mutate_document(data, read_spec(dark_model).model_dump(mode="json")))
    weights = safetensors.numpy.load_file(dark_model)
    path = fuzz_directory / "m.safetensors"
    safetensors.numpy.save_file(weights, path, {METADATA_KEY: spec})
    with suppress(InputError):
        result = segment(
            make_texture(64, 64), path.parent / "out", mpp=2, model=path, overwrite=True
        )
        assert result.labels.compute_tissue_mm2() > 0


@given(st.data())
def test_corrupt_model_file_is_read_or_rejected(fuzz_directory, dark_model, data):
    content = dark_model.read_bytes()
    path = fuzz_directory / "b.safetensors"
    path.write_bytes(splice_bytes(data, content[:3000]) + content[3000:])
    with suppress(InputError):
        assert segment(make_texture(64, 64), mpp=2, model=path).labels.compute_tissue_mm2() > 0


@FUZZ_SETTINGS
@given(st.data())
def test_mutated_result_summary_is_read_or_rejected(fuzz_directory, data):
    if not (fuzz_directory / "summary").exists():
        save_result(make_segmentation(np.ones((8, 8))), fuzz_directory / "r")
        (fuzz_directory / "r/summary.json").rename(fuzz_directory / "summary")
    summary = mutate_document(data, json.loads((fuzz_directory / "summary").read_text("utf-8")))
    (fuzz_directory / "r/summary.json").write_text(json.dumps(summary))
    with suppress(InputError):
        assert measure(load_result(fuzz_directory / "r")).figures.composition.tissue_mm2 > 0
