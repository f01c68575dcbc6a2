"""Scores and measurements."""
