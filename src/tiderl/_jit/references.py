"""Pass named tuples to kernels by reference.

Numba flattens a tuple into a call's arguments, seven for each array. With dozens of arrays, copying those dominates the
generated code.
"""

lazy from tiderl._jit.reference_type import register_tuple_class

_tuple_classes: list[type] = []


def pass_by_reference[T: type](tuple_class: T) -> T:
    """Decorate a named tuple that only Python constructs, and whose fields kernels read only by name."""
    _tuple_classes.append(tuple_class)
    return tuple_class


def register_tuple_classes() -> None:
    """Register the decorated classes with Numba, which is not imported until a kernel needs it."""
    for tuple_class in _tuple_classes:
        register_tuple_class(tuple_class)
