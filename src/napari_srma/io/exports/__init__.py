"""Writers of rasters, outlines, tables and images."""
