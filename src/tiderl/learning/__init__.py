"""Learners that see only observations, rewards and episode terminations."""
