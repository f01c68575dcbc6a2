"""Entry points: the reader, the writer, the sample and the launcher."""
