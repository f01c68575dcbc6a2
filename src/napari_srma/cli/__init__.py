"""Argument parsing and terminal progress."""
