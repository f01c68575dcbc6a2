"""What surrounds the panels: their docks, the toolbar and the overview."""
