"""The Adapt panel: adapting a model to the user's slides."""
