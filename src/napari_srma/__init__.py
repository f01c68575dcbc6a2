"""Fast tissue segmentation of whole slides. For research use.

Each export is imported on first use, so that plugin discovery and `--help` stay fast. Type checkers
read the imports under `TYPE_CHECKING`; a test checks that they match `_EXPORT_MODULES`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_EXPORT_MODULES = {
    "Cancelled": "core.errors",
    "InputError": "core.errors",
    "LocaliserSettings": "training.wsol.settings",
    "Progress": "core.progress",
    "ResultExistsError": "core.errors",
    "Ruler": "analysis.measurement.rulers",
    "Source": "datasets.recipe",
    "SrmaSettings": "training.srma.settings",
    "Study": "study.study",
    "TrainSettings": "training.supervised.settings",
    "Unlabelled": "training.srma.settings",
    "UnsuitableSlideError": "core.errors",
    "accept_result": "workflows.accept",
    "adapt": "workflows.adapt",
    "add_model": "workflows.add_model",
    "cam": "workflows.cam",
    "cohort": "workflows.cohort.run",
    "embed": "workflows.embed",
    "evaluate": "workflows.evaluate",
    "export": "io.exports.segmentation",
    "export_measurement": "reports.measurement_report",
    "export_scores": "reports.score_report",
    "export_study_report": "workflows.cohort.study_report",
    "keep_model": "models.registry",
    "list_scenes": "slides.reader",
    "load_result": "io.results.result_directory",
    "measure": "workflows.measure",
    "open_slide": "slides.reader",
    "refresh_study": "workflows.cohort.refresh",
    "save_heatmaps": "io.results.heatmap_directory",
    "save_result": "workflows.save",
    "segment": "workflows.segment",
    "teach": "workflows.teach",
    "train_localiser": "workflows.train.localiser",
    "train_on_annotations": "workflows.annotations.train",
    "train_srma": "workflows.train.srma",
    "train_supervised": "workflows.train.supervised",
    "validate": "workflows.validate",
}

if TYPE_CHECKING:
    from napari_srma.analysis.measurement.rulers import Ruler as Ruler
    from napari_srma.core.errors import Cancelled as Cancelled
    from napari_srma.core.errors import InputError as InputError
    from napari_srma.core.errors import ResultExistsError as ResultExistsError
    from napari_srma.core.errors import UnsuitableSlideError as UnsuitableSlideError
    from napari_srma.core.progress import Progress as Progress
    from napari_srma.datasets.recipe import Source as Source
    from napari_srma.io.exports.segmentation import export as export
    from napari_srma.io.results.heatmap_directory import save_heatmaps as save_heatmaps
    from napari_srma.io.results.result_directory import load_result as load_result
    from napari_srma.models.registry import keep_model as keep_model
    from napari_srma.reports.measurement_report import export_measurement as export_measurement
    from napari_srma.reports.score_report import export_scores as export_scores
    from napari_srma.slides.reader import list_scenes as list_scenes
    from napari_srma.slides.reader import open_slide as open_slide
    from napari_srma.study.study import Study as Study
    from napari_srma.training.srma.settings import SrmaSettings as SrmaSettings
    from napari_srma.training.srma.settings import Unlabelled as Unlabelled
    from napari_srma.training.supervised.settings import TrainSettings as TrainSettings
    from napari_srma.training.wsol.settings import LocaliserSettings as LocaliserSettings
    from napari_srma.workflows.accept import accept_result as accept_result
    from napari_srma.workflows.adapt import adapt as adapt
    from napari_srma.workflows.add_model import add_model as add_model
    from napari_srma.workflows.annotations.train import train_on_annotations as train_on_annotations
    from napari_srma.workflows.cam import cam as cam
    from napari_srma.workflows.cohort.refresh import refresh_study as refresh_study
    from napari_srma.workflows.cohort.run import cohort as cohort
    from napari_srma.workflows.cohort.study_report import export_study_report as export_study_report
    from napari_srma.workflows.embed import embed as embed
    from napari_srma.workflows.evaluate import evaluate as evaluate
    from napari_srma.workflows.measure import measure as measure
    from napari_srma.workflows.save import save_result as save_result
    from napari_srma.workflows.segment import segment as segment
    from napari_srma.workflows.teach import teach as teach
    from napari_srma.workflows.train.localiser import train_localiser as train_localiser
    from napari_srma.workflows.train.srma import train_srma as train_srma
    from napari_srma.workflows.train.supervised import train_supervised as train_supervised
    from napari_srma.workflows.validate import validate as validate
else:
    __all__ = list(_EXPORT_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _EXPORT_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)
