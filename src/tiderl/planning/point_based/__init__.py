"""Point-based POMDP planning: alpha vectors as a lower bound, and sawtooth interpolation as an upper bound."""
