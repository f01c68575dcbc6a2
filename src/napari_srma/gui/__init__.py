"""The napari plugin: the only package that imports Qt and napari."""
