"""The public Python API: blocking functions with frozen settings."""
