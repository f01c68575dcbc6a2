"""Drawing a map at screen resolution, and painting on it."""
