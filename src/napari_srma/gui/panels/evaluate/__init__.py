"""The Evaluate panel: scoring results against ground truth."""
