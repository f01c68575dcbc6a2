"""The Measure panel: stroma percentage, tumour bed and invasive margin."""
