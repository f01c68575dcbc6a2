"""Reading annotations, and reading and writing results."""
