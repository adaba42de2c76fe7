"""Sweeps over settings and seeds, their stored results, figures and reports."""
