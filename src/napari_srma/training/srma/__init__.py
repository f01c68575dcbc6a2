"""Self-Rule to Multi-Adapt (Abbet et al. 2022), and its baselines."""
