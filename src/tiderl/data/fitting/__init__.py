"""Fit a POMDP to episodes, by Baum–Welch with state splitting and merging."""
