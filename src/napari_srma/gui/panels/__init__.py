"""One package per dock widget. Its controllers import no Qt, and no panel imports another."""
