"""The Cohort panel: processing a directory of slides."""
