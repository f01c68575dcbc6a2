"""The Compare CAMs panel: class activation maps side by side."""
