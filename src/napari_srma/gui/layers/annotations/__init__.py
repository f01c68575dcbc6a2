"""The annotation layer."""
