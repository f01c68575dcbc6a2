"""Weakly supervised object localisation."""
