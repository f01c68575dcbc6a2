"""The one check of a changed model, for teaching, adaptation, SRMA and annotation training."""
