import polars as pl
from threadpoolctl import threadpool_limits

import tiderl as td


def test_an_update_does_not_depend_on_the_number_of_blas_threads():
    business = td.examples.Retention(customers=3000)
    log = pl.concat([business.week() for _ in range(6)])
    lifts = set()
    for thread_count in (1, 2):
        with threadpool_limits(thread_count, "blas"):
            lifts.add(td.Retrainer(0.95).update(log, {"features": "*", "terminated": "left"}).lift)
    assert len(lifts) == 1
