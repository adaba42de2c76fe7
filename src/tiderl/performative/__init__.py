"""Worlds that shift in response to the deployed policy (Rank et al. 2024)."""
