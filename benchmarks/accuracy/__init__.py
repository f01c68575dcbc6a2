"""Accuracy on held-out data."""
