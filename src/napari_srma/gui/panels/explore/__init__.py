"""The Explore panel: a model's embedding of a slide."""
