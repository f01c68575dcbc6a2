"""The subcommands of `napari-srma`."""
