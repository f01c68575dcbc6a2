"""Readers of outlines and masks from other programs."""
