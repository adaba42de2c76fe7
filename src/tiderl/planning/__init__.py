"""Solve a known model."""
