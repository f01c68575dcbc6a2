"""Running a model over a slide."""
