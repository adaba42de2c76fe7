"""The searches for a stable point, with and without regularization."""
