"""The one store of a study: its slides, their maps and edits, and the derived table."""
