"""The session as napari layers. This package needs napari's `ViewerModel`, but not Qt."""
