"""The upper bound: the fast informed bound, tightened by HSVI with sawtooth interpolation."""
