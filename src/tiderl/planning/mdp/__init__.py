"""Solve a Markov decision process, whose state is observed."""
