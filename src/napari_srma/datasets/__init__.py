"""Labelled and unlabelled training data."""
