"""Compare many numbers with one SIMD register of thresholds. Numba itself vectorises only long loops.

The operation is defined in NumPy, which runs with NUMBA_DISABLE_JIT, and in LLVM IR.
"""

import functools
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tiderl._base.arrays import INDEX, Array

LANES = 16
RANDOM_RANGE = 2**30  # Bounds numbers and thresholds, so that their difference fits a signed 32-bit integer.
_VECTOR = ir.VectorType(ir.IntType(32), LANES)


def _compute_ranks(
    words: Array, first: int, last: int, thresholds: Array, ranks: Array, offset: int, base: int
) -> None:
    """Set `ranks[k] = base + count(numbers[first:last] < thresholds[k])` for `LANES` indices k from `offset`.

    Each of the `words` holds two numbers of 32 bits. The `LANES` numbers from `last` on are overwritten.
    """
    numbers = words.view(INDEX)
    numbers[last : last + LANES] = RANDOM_RANGE
    ranks[offset : offset + LANES] = base + (numbers[first:last, None] < thresholds[offset : offset + LANES]).sum(
        axis=0
    )


def _generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    _, first, last, _, _, offset, base = arguments

    def get_address(position: int, index: Any) -> Any:
        array = context.make_array(signature.args[position])(context, builder, arguments[position])
        return builder.gep(builder.bitcast(array.data, _VECTOR.element.as_pointer()), [index])

    def get_vector_address(position: int, index: Any) -> Any:
        return builder.bitcast(get_address(position, index), _VECTOR.as_pointer())

    def broadcast_scalar(number: Any) -> Any:
        alone = builder.insert_element(_VECTOR(None), number, _VECTOR.element(0))
        return builder.shuffle_vector(alone, alone, _VECTOR(None))

    builder.store(_VECTOR(RANDOM_RANGE), get_vector_address(0, last), align=4)
    thresholds = builder.load(get_vector_address(3, offset), align=4)
    initial_ranks = broadcast_scalar(builder.trunc(base, _VECTOR.element))
    preheader = builder.block
    header, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(header)
    builder.position_at_end(header)
    index, ranks = builder.phi(first.type), builder.phi(_VECTOR)
    index.add_incoming(first, preheader)
    ranks.add_incoming(initial_ranks, preheader)
    builder.cbranch(builder.icmp_signed("<", index, last), body, end)
    builder.position_at_end(body)
    numbers = [builder.load(get_address(0, builder.add(index, index.type(i)))) for i in range(LANES)]
    below = [builder.lshr(builder.sub(broadcast_scalar(number), thresholds), _VECTOR(31)) for number in numbers]
    ranks.add_incoming(builder.add(ranks, functools.reduce(builder.add, below)), body)
    index.add_incoming(builder.add(index, index.type(LANES)), body)
    builder.branch(header)
    builder.position_at_end(end)
    builder.store(ranks, get_vector_address(4, offset), align=4)


def _infer_signature(
    _: Any, words: Any, first: Any, last: Any, thresholds: Any, ranks: Any, offset: Any, base: Any
) -> Any:
    return types.void(words, types.int64, types.int64, thresholds, ranks, types.int64, types.int64), _generate_code


compute_ranks = _compute_ranks if numba.config.DISABLE_JIT else intrinsic(_infer_signature)
