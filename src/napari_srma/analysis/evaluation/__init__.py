"""Scoring a segmentation against ground truth."""
