"""Training workflows."""
