"""Resolving the classes of a new model, and loading its initial weights."""

from collections.abc import Collection
from typing import Any

from torch import nn

from napari_srma.core.classes import ClassSet
from napari_srma.core.errors import InputError
from napari_srma.core.label_sets import parse_label
from napari_srma.datasets.recipe import Recipe
from napari_srma.models.networks.backbones import load_timm_weights
from napari_srma.models.networks.dense import ResNetEncoder
from napari_srma.models.registry import is_model_reference
from napari_srma.models.serialization import load_model
from napari_srma.models.spec import ModelSpec


def resolve_classes(
    settings: Recipe, labels: Collection[str], *, negations_are_classes: bool = False
) -> ClassSet:
    """Return `settings.classes`, or else the classes that `labels` name.

    A negated label, such as "benign" or "not TUM", is a set of the other classes. It is a class of
    its own if `negations_are_classes`, or if there would otherwise be only one class.
    """
    negations = sorted({label for label in labels if parse_label(label)[1]})
    naming_labels = set(labels).difference(negations) if negations_are_classes else set(labels)
    names = [name for label in sorted(naming_labels) for name in parse_label(label)[0]]
    classes = ClassSet.from_names(settings.classes or names)
    if len(classes) == 1 or (negations_are_classes and not settings.classes):
        classes = ClassSet.from_names([*names, *negations])
    if len(classes) < 2:
        raise InputError(
            f"{settings.sources[0].folder} has only one class. Training needs at least two."
        )
    return classes


def copy_matching_weights(network: nn.Module, source_network: nn.Module) -> None:
    """Copy each tensor of `source_network` that has the same name and shape in `network`."""
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    matching_weights = {
        name: tensor
        for name, tensor in source_network.state_dict().items()
        if shapes.get(name) == tensor.shape
    }
    network.load_state_dict(matching_weights, strict=False)


def load_pretrained_weights(
    name: str, spec: ModelSpec, network: ResNetEncoder
) -> tuple[dict[str, Any], ...]:
    """Load the model or timm weights `name`, if any, into `network`, and return their history."""
    if not is_model_reference(name):
        if name:
            load_timm_weights(network, name)
        return ()
    pretrained = load_model(name)
    if not isinstance(pretrained.network, ResNetEncoder):
        kind = "another kind of network" if pretrained.spec.segments_tissue else "a heatmap model"
        raise InputError(f"{name} is {kind}. A tissue model cannot start from it.")
    if pretrained.spec.blocks[:3] != spec.blocks[:3]:
        raise InputError(f"To start from {name}, use its blocks {pretrained.spec.blocks}.")
    reuses_classifier = not (spec.is_patch_wise or pretrained.spec.is_patch_wise)
    if reuses_classifier and pretrained.spec.classes.codes != spec.classes.codes:
        raise InputError(
            f"To continue {name}, use a recipe with its classes "
            f"({', '.join(pretrained.spec.classes.codes)})."
        )
    copy_matching_weights(network, pretrained.network)
    return pretrained.spec.history
