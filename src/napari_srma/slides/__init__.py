"""Slide reading and tissue detection."""
