"""Application state and background jobs, independent of Qt and napari."""
