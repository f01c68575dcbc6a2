"""Source-free domain adaptation of a trained model to unlabelled tiles."""
