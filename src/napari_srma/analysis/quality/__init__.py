"""The quality check of a slide: illumination, stain, artefacts, and reasons for a review."""
