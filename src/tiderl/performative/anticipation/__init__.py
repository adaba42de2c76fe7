"""The surrogate-based search of solver "anticipating" in a simulated world."""
