"""A SIMD vector of 16 float32 values for kernels, because LLVM vectorises only long loops by itself.

`+` and `*` are elementwise. With the JIT disabled, a vector is a NumPy array.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from tiderl._base.arrays import Array, Integer

VECTOR_WIDTH = 16
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
_FAST_MATH_FLAGS = ("reassoc", "contract")


class _FloatVectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _FloatVectorType("float32x16")
register_model(_FloatVectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _LLVM_VECTOR))


def _register_operator(operation: Callable[..., Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda left, right: _VECTOR if left == right == _VECTOR else None)
    lower_builtin(operation, _FloatVectorType, _FloatVectorType)(
        lambda _, builder, __, arguments: getattr(builder, instruction)(*arguments, flags=_FAST_MATH_FLAGS)
    )


_register_operator(operator.add, "fadd")
_register_operator(operator.mul, "fmul")


def _compile_as(definition: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Replace a NumPy reference implementation by the intrinsic `definition`, unless the JIT is disabled."""
    return lambda reference: reference if numba.config.DISABLE_JIT else intrinsic(definition)


def _emit_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), _LLVM_VECTOR.as_pointer())


def _define_load(_: Any, array: Any, index: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, signature, arguments), align=4)

    return _VECTOR(array, types.int64), emit_code


def _define_store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_pointer(context, builder, signature, arguments), align=4)

    return types.void(array, types.int64, _VECTOR), emit_code


def _define_broadcast(_: Any, value: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = builder.insert_element(_LLVM_VECTOR(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), VECTOR_WIDTH)(None))

    return _VECTOR(types.float32), emit_code


def _define_sum(_: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _LLVM_VECTOR])
        function = builder.module.declare_intrinsic(f"llvm.vector.reduce.fadd.v{VECTOR_WIDTH}f32", fnty=function_type)
        return builder.call(function, [ir.FloatType()(-0.0), arguments[0]], fastmath=_FAST_MATH_FLAGS)

    return types.float32(_VECTOR), emit_code


@_compile_as(_define_load)
def load_vector(array: Array, index: Integer) -> Any:
    """Return `array[index : index + VECTOR_WIDTH]`, which must be within bounds."""
    return array[index : index + VECTOR_WIDTH].copy()


@_compile_as(_define_store)
def store_vector(array: Array, index: Integer, vector: Any) -> None:
    array[index : index + VECTOR_WIDTH] = vector


@_compile_as(_define_broadcast)
def broadcast_scalar(value: float) -> Any:
    return np.full(VECTOR_WIDTH, value, np.float32)


@_compile_as(_define_sum)
def sum_vector(vector: Any) -> Any:
    return vector.sum()
