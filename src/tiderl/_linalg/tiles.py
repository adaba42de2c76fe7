"""SIMD micro-kernels on tiles of a flat, row-major matrix M. Numba vectorises only long loops by itself.

A tile starts at (`row`, `column`) and has `TILE` columns. Each operation is defined in NumPy, which runs when the JIT
is disabled, and overloaded with LLVM code that keeps the tile in vector registers.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from tiderl._base.arrays import Array

TILE = 8
_POINTER = ir.DoubleType().as_pointer()
_VECTOR = ir.VectorType(ir.DoubleType(), TILE)
_overload_options: dict[str, Any] = {"strict": False, "jit_options": {"forceinline": True}}


class _TileBuilder:
    """Emits the loads, stores and products for one tile, whose rows it keeps in `variables`."""

    def __init__(self, builder: Any, address: Any, width: Any, row: Any, column: Any, row_count: int) -> None:
        self.builder = builder
        self.data = builder.inttoptr(address, _POINTER)
        self.width = width
        self.column = column
        self.rows = [builder.add(row, row.type(offset)) for offset in range(row_count)]
        with builder.goto_entry_block():  # LLVM promotes only these allocations to registers.
            self.variables = [builder.alloca(_VECTOR) for _ in self.rows]
        for index, variable in zip(self.rows, self.variables, strict=True):
            builder.store(self.load_row(index), variable)

    def get_pointer(self, row: Any, column: Any) -> Any:
        return self.builder.gep(self.data, [self.builder.add(self.builder.mul(row, self.width), column)])

    def load_row(self, row: Any) -> Any:
        return self.builder.load(self._get_row_pointer(row), align=8)

    def store_rows(self) -> None:
        for row, variable in zip(self.rows, self.variables, strict=True):
            self.builder.store(self.builder.load(variable), self._get_row_pointer(row), align=8)

    def scale_vector(self, scalar: Any, vector: Any) -> Any:
        first = self.builder.insert_element(_VECTOR(None), scalar, ir.IntType(32)(0))
        broadcast = self.builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), TILE)(None))
        return self.builder.fmul(broadcast, vector, flags=["contract"])

    def _get_row_pointer(self, row: Any) -> Any:
        return self.builder.bitcast(self.get_pointer(row, self.column), _VECTOR.as_pointer())


def _define_rank_update(row_count: int, sign: int) -> Callable[..., None]:
    def update_tile(flat: Array, width: int, row: int, column: int, start: int, stop: int) -> None:
        """Compute `M[i, j] += sign · Σ_k M[k, i] M[k, j]` for `start ≤ k < stop`, on a tile of `row_count` rows."""
        matrix = flat[: max(width, stop) * width].reshape(-1, width)
        product = matrix[start:stop, row : row + row_count].T @ matrix[start:stop, column : column + TILE]
        matrix[row : row + row_count, column : column + TILE] += sign * product

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        address, width, row, column, start, stop = arguments
        tile = _TileBuilder(builder, address, width, row, column, row_count)
        accumulate = builder.fadd if sign > 0 else builder.fsub
        entry = builder.block
        loop = builder.append_basic_block()
        end = builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", start, stop), loop, end)
        builder.position_at_end(loop)
        k = builder.phi(start.type)
        source = tile.load_row(k)
        for i, total in zip(tile.rows, tile.variables, strict=True):
            product = tile.scale_vector(builder.load(tile.get_pointer(k, i)), source)
            builder.store(accumulate(builder.load(total), product, flags=["contract"]), total)
        next_k = builder.add(k, k.type(1))
        k.add_incoming(start, entry)
        k.add_incoming(next_k, loop)
        builder.cbranch(builder.icmp_signed("<", next_k, stop), loop, end)
        builder.position_at_end(end)
        tile.store_rows()

    def infer_signature(_: Any, address: Any, width: Any, row: Any, column: Any, start: Any, stop: Any) -> Any:
        return types.void(address, *[types.int64] * 5), generate_code

    update_at = intrinsic(infer_signature)

    def call_update(flat: Any, width: Any, row: Any, column: Any, start: Any, stop: Any) -> None:
        update_at(flat.ctypes.data, width, row, column, start, stop)

    overload(update_tile, **_overload_options)(lambda *_: call_update)
    return update_tile


add_half_tile = _define_rank_update(TILE // 2, 1)  # A whole tile would not fit in AVX2's registers.
subtract_half_tile = _define_rank_update(TILE // 2, -1)
subtract_tile_row = _define_rank_update(1, -1)


def eliminate_tile(flat: Array, width: int, row: int, pivot_count: int, min_pivots: Array) -> None:
    """Factorise the first `pivot_count` rows of the diagonal tile at `row`, and update its other rows.

    The diagonal is stored inverted. The pivot of row i is at least `min_pivots[i]`.
    """
    tile = flat[: width * width].reshape(width, width)[row : row + TILE, row : row + TILE]
    for i in range(min(pivot_count, TILE)):
        root = max(tile[i, i], min_pivots[row + i]) ** -0.5
        tile[i] *= root
        tile[i + 1 :, i + 1 :] -= tile[i, i + 1 :, None] * tile[i, i + 1 :]
        tile[i, i] = root


def _generate_elimination(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
    address, width, row, pivot_count, min_pivots = arguments
    tile = _TileBuilder(builder, address, width, row, row, TILE)
    min_pivots = builder.inttoptr(min_pivots, _POINTER)
    square_root = builder.module.declare_intrinsic("llvm.sqrt", [ir.DoubleType()])
    for i, variable in enumerate(tile.variables):
        with builder.if_then(builder.icmp_signed(">", pivot_count, row.type(i))):
            vector = builder.load(variable)
            pivot = builder.extract_element(vector, row.type(i))
            min_pivot = builder.load(builder.gep(min_pivots, [tile.rows[i]]))
            pivot = builder.select(builder.fcmp_ordered(">", pivot, min_pivot), pivot, min_pivot)
            inverse = builder.fdiv(pivot.type(1), pivot)
            for j, lower in enumerate(tile.variables[i + 1 :], i + 1):
                product = tile.scale_vector(builder.fmul(builder.extract_element(vector, row.type(j)), inverse), vector)
                builder.store(builder.fsub(builder.load(lower), product, flags=["contract"]), lower)
            root = builder.call(square_root, [inverse])  # The next pivot does not depend on it.
            builder.store(builder.insert_element(tile.scale_vector(root, vector), root, row.type(i)), variable)
    tile.store_rows()


def _infer_elimination_signature(_: Any, address: Any, width: Any, row: Any, pivot_count: Any, min_pivots: Any) -> Any:
    return types.void(address, *[types.int64] * 3, min_pivots), _generate_elimination


def _call_elimination(flat: Any, width: Any, row: Any, pivot_count: Any, min_pivots: Any) -> None:
    _eliminate_at(flat.ctypes.data, width, row, pivot_count, min_pivots.ctypes.data)


_eliminate_at = intrinsic(_infer_elimination_signature)
overload(eliminate_tile, **_overload_options)(lambda *_: _call_elimination)
