"""Editing, importing and learning from a slide's annotations."""
