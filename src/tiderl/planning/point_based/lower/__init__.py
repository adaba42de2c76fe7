"""The lower bound: alpha vectors, each the exact value of a node of a finite-state controller."""
