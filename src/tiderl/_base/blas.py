"""Make BLAS results independent of the number of cores."""

from collections.abc import Iterator
from contextlib import contextmanager

lazy from threadpoolctl import threadpool_limits


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS on one thread, since its order of summation depends on the thread count. Also works as a decorator."""
    with threadpool_limits(1, "blas"):
        yield
