"""Predictors, which run a model on a device."""
