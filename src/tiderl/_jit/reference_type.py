"""The Numba type of a named tuple that is passed by reference."""

from typing import Any

import numba
from llvmlite import ir
from numba import extending, types


def register_tuple_class(tuple_class: type) -> None:
    """Make Numba type the instances of `tuple_class` as references."""
    extending.typeof_impl.register(
        tuple_class, lambda value, _: _Reference([numba.typeof(field) for field in value], tuple_class)
    )


class _Reference(types.NamedTuple):  # type: ignore[misc]
    """A pointer to a named tuple, valid until the kernel that Python called returns."""

    def __init__(self, field_types: list[Any], tuple_class: Any) -> None:
        super().__init__(field_types, tuple_class)
        self.referent = types.NamedTuple(field_types, tuple_class)
        self.name = f"&{self.referent.name}"


@extending.register_model(_Reference)
class _ReferenceModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, reference: _Reference) -> None:
        super().__init__(manager, reference, manager.lookup(reference.referent).get_value_type().as_pointer())


@extending.unbox(_Reference)  # type: ignore[untyped-decorator]
def _unbox_reference(reference: _Reference, value: Any, unboxer: Any) -> Any:
    referent = unboxer.unbox(reference.referent, value)
    with unboxer.builder.goto_entry_block():
        pointer = unboxer.builder.alloca(referent.value.type)
    unboxer.builder.store(referent.value, pointer)

    def release_fields() -> None:
        if unboxer.context.enable_nrt:
            unboxer.context.nrt.decref(unboxer.builder, reference.referent, unboxer.builder.load(pointer))

    return extending.NativeValue(pointer, referent.is_error, release_fields)


@extending.lower_getattr_generic(_Reference)  # type: ignore[untyped-decorator]
def _load_field(context: Any, builder: Any, reference: _Reference, pointer: Any, name: str) -> Any:
    index = reference.fields.index(name)
    field = builder.load(builder.gep(pointer, [ir.IntType(32)(0), ir.IntType(32)(index)], inbounds=True))
    field.set_metadata("invariant.load", builder.module.add_metadata([]))  # Lets LLVM hoist the load out of loops.
    if context.enable_nrt:
        context.nrt.incref(builder, reference.types[index], field)
    return field
