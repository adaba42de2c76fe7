"""Learn and evaluate policies on raw feature columns."""
