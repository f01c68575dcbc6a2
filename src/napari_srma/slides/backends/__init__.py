"""A backend for each slide format."""
