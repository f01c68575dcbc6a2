"""The verdict on a changed model, as plain data. Imports no torch."""

from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from napari_srma.core.classes import TissueClass
from napari_srma.models.spec import ModelSpec

_HISTORY_KEY = "review"
_MAX_LISTED_FINDINGS = 3


class ClassChange(BaseModel, frozen=True):
    """One class under the old and the new model. Each figure is `(old, new)`, from 0 to 1."""

    tissue_class: TissueClass
    recognised: tuple[float, float] | None = None
    """The fraction of its reference tissue that is classified correctly."""
    share: tuple[float, float] | None = None
    """Its mean fraction of the tissue sampled from the user's slides."""


class Finding(BaseModel, frozen=True):
    location: str
    """The tissue that it was found on, such as "reference tissue" or a slide's name."""
    text: str
    is_on_slide: bool = False


def _join_findings(findings: list[Finding]) -> str:
    """Return a sentence for each location of the first few `findings`."""
    sentences = []
    for location, group in groupby(findings[:_MAX_LISTED_FINDINGS], attrgetter("location")):
        text = "; ".join(finding.text for finding in group)
        sentences.append(f"On {location}, {text}." if location else f"{text}.")
    if (omitted_count := len(findings) - _MAX_LISTED_FINDINGS) > 0:
        sentences.append(f"(And {omitted_count} more.)")
    return " ".join(sentences)


class ModelReview(BaseModel, frozen=True):
    """How a new model differs from the one that it was made from, and whether to keep it."""

    format_version: Literal[1] = 1
    changes: list[ClassChange] = []
    false_tumour: tuple[float, float] | None = None
    """The fraction of tumour-free reference tissue that the old and the new model call tumour."""
    harms: list[Finding] = []
    gains: list[Finding] = []
    checked_tissue: list[str] = []
    """What both models were run on, such as "reference tissue" and "3 of your slides"."""
    notes: list[str] = []
    held_back_path: Path | None = None
    """The file that received the new model in place of the requested one, if any."""

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> Self | None:
        """Return the review in the last history entry of `spec`, if it has one."""
        stored = spec.history[-1].get(_HISTORY_KEY) if spec.history else None
        return cls.model_validate(stored) if stored else None

    def with_harms(self, *harms: Finding) -> Self:
        return self.model_copy(update={"harms": [*self.harms, *harms]})

    def with_notes(self, *notes: str) -> Self:
        return self.model_copy(update={"notes": [*self.notes, *notes]})

    def without_slide_names(self) -> Self:
        """Return a copy for a model file, which gets shared: a name may identify a patient."""
        harms = [
            Finding(location="one slide", text=harm.text) if harm.is_on_slide else harm
            for harm in self.harms
        ]
        return self.model_copy(update={"harms": harms, "notes": [], "held_back_path": None})

    def add_to_spec(self, spec: ModelSpec) -> ModelSpec:
        """Return `spec` with `without_slide_names()` in its last history entry."""
        stored = self.without_slide_names().model_dump(mode="json")
        history = (*spec.history[:-1], spec.history[-1] | {_HISTORY_KEY: stored})
        return spec.model_copy(update={"history": history})

    @property
    def is_harmful(self) -> bool:
        return bool(self.harms)

    @property
    def needs_attention(self) -> bool:
        return self.is_harmful or not self.checked_tissue

    @property
    def summary(self) -> str:
        """Whether to keep the model, and why."""
        if self.harms:
            return f"Do not keep the new model. {self.describe_harms()}"
        if not self.checked_tissue:
            return "The new model could not be checked. Try it on other slides before you keep it."
        verdict = f"The new model can be kept: no harm found on {' or '.join(self.checked_tissue)}."
        return f"{verdict} {_join_findings(self.gains)}".rstrip()

    def describe_harms(self) -> str:
        return _join_findings(self.harms)

    def format_rows(self) -> list[list[str]]:
        """Return `[name, recognised, share]` for each of `changes`, then for `false_tumour`."""

        def format_pair(pair: tuple[float, float] | None, decimals: int) -> str:
            return " → ".join(f"{100 * value:.{decimals}f}" for value in pair or ())

        rows = [
            [
                change.tissue_class.name,
                format_pair(change.recognised, 0),
                format_pair(change.share, 1),
            ]
            for change in self.changes
        ]
        if self.false_tumour:
            rows.append(["False tumour", format_pair(self.false_tumour, 1), ""])
        return rows
