"""Qt widgets and event-loop plumbing that the panels share."""
