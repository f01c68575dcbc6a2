"""The Slides panel: the list of the study's slides, for review."""
