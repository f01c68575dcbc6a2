"""Processing many slides into one output directory."""
