"""Tissue composition, tumour zones and stroma fields."""
