"""Our objects as arguments of a user's `njit` function.

There an object is the address of a record that it shares with Python. The record holds the
addresses of the object's arrays and of its compiled kernels, so the user's function compiles
quickly, its cache holds none of our arithmetic, and Python may replace an array between calls.

A class joins in with two members. The property `_numba_type_` imports the module that defines its
`ObjectType`, which nothing else imports. `_enter_compiled()` runs as each call starts, and returns
the record's address with whatever must stay alive for it.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_setattr
from numba.extending import NativeValue, box, intrinsic, models, register_model, unbox

from fastslope._compile.jit import source_digest


class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        owner = ("meminfo", types.MemInfoPointer(types.voidptr))
        super().__init__(manager, kind, [owner, ("object", types.voidptr), ("address", types.intp)])


class ObjectType(types.Type):
    """Subclass it, and give the subclass members with `overload_method` and its like.

    Numba's cache tells types apart by name, so the name covers our sources and the `variant`.
    """

    def __init__(self, variant: str = "") -> None:
        super().__init__(f"{type(self).__name__}({variant})@{source_digest()}")

    def __init_subclass__(cls) -> None:
        register_model(cls)(_Model)


def refuse_overrides(instance: Any, base: type, *names: str) -> None:
    """Compiled code would skip a subclass's own version of a member, and say nothing."""
    for name in names:
        if name in vars(instance) or getattr(type(instance), name) is not getattr(base, name):
            raise TypeError(
                f"this {type(instance).__name__} overrides {name}, which a compiled function "
                f"cannot call; pass a plain {base.__name__}"
            )


@unbox(ObjectType)
def _unbox(kind: Any, instance: Any, c: Any) -> Any:
    """The value owns a reference, as a generator or a typed list can outlive the call."""
    value = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    entered = c.pyapi.call_method(instance, "_enter_compiled")
    failed = cgutils.is_null(c.builder, entered)
    with c.builder.if_then(c.builder.not_(failed)):
        owners = c.pyapi.tuple_pack([instance, entered])
        value.object = c.builder.bitcast(instance, cgutils.voidptr_t)
        value.address = c.pyapi.long_as_longlong(c.pyapi.tuple_getitem(entered, 0))
        value.meminfo = c.pyapi.nrt_meminfo_new_from_pyobject(value.object, owners)
        c.pyapi.decref(owners)
        c.pyapi.decref(entered)
    return NativeValue(value._getvalue(), is_error=failed)


@box(ObjectType)
def _box(kind: Any, native: Any, c: Any) -> Any:
    value = cgutils.create_struct_proxy(kind)(c.context, c.builder, value=native)
    instance = c.builder.bitcast(value.object, c.pyapi.pyobj)
    c.pyapi.incref(instance)
    c.context.nrt.decref(c.builder, kind, native)
    return instance


@intrinsic
def address_of(typing: Any, instance: Any) -> Any:
    """Of the record that `_enter_compiled` gave."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.create_struct_proxy(instance)(context, builder, value=arguments[0]).address

    return types.intp(instance), generate


@intrinsic(prefer_literal=True)
def call_python(typing: Any, instance: Any, method: Any) -> Any:
    """Calls a method with no arguments, for rare work such as allocating. Its errors pass on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        python = context.get_python_api(builder)
        value = cgutils.create_struct_proxy(instance)(context, builder, value=arguments[0])
        lock = python.gil_ensure()
        result = python.call_method(
            builder.bitcast(value.object, python.pyobj), method.literal_value
        )
        python.decref(result)
        python.gil_release(lock)
        with builder.if_then(cgutils.is_null(builder, result), likely=False):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.void(instance, method), generate


def overload_setter(kind: type, name: str) -> Callable[[Any], Any]:
    """Makes `function(instance, value)` the setter of an `overload_attribute`."""

    def decorate(function: Any) -> Any:
        @lower_setattr(kind, name)
        def assign(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            returns_nothing = types.void(*signature.args)
            return context.compile_internal(builder, function, returns_nothing, arguments)

        return function

    return decorate
