"""The learner and the value model for a small set of discrete states."""
