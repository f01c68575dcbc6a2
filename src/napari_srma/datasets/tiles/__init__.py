"""Training tiles for tissue models, from annotated slides and labelled patches."""
