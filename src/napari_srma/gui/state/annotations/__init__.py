"""The active slide's annotations."""
