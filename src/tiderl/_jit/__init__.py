"""Numba decorators and random streams for compiled kernels."""
