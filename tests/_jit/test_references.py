import sys
from typing import NamedTuple

import numpy as np

from tiderl._jit.decorators import helper, kernel
from tiderl._jit.references import pass_by_reference


@pass_by_reference
class Buffers(NamedTuple):
    source: np.ndarray
    factor: float
    target: np.ndarray


@helper
def scale_element(buffers, index):
    buffers.target[index] = buffers.factor * buffers.source[index]


@kernel
def scale_all(buffers):
    for index in range(len(buffers.source)):
        scale_element(buffers, index)


def test_a_kernel_reads_and_writes_fields_and_leaks_no_reference():
    buffers = Buffers(np.arange(3.0), 2.0, np.zeros(3))
    scale_all(buffers)
    reference_count = sys.getrefcount(buffers.source)
    scale_all(buffers)
    assert buffers.target.tolist() == [0, 2, 4]
    assert sys.getrefcount(buffers.source) == reference_count
