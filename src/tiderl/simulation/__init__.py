"""Sample steps and episodes from a model or a live environment."""
