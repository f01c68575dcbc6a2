"""Supervised training of tissue models."""
