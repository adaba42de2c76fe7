"""Periodic agent-state based Q-learning (PASQL)."""
