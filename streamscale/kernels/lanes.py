"""Intrinsics for SIMD vectors of eight float64 lanes.

Without fastmath, LLVM vectorizes no sum, minimum or maximum of floats. With explicit lanes, the
order of operations is that of the source, so every processor gives the same bits. LLVM lowers the
vectors to whichever instructions the processor has.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from streamscale.jit.compiler import intrinsic

LANE_COUNT = 8

type Lanes = Any


@cache
def _create_lanes_type() -> Any:
    from llvmlite import ir
    from numba.core import types
    from numba.extending import models, register_model

    class LanesType(types.Type):  # type: ignore[misc]
        pass

    @register_model(LanesType)
    class LanesModel(models.PrimitiveModel):  # type: ignore[misc]
        def __init__(self, manager: Any, numba_type: Any) -> None:
            super().__init__(manager, numba_type, ir.VectorType(ir.DoubleType(), LANE_COUNT))

    return LanesType("Lanes")


def _get_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    """Return a pointer to the `LANE_COUNT` items of a contiguous `array`, from `index` on."""
    from llvmlite import ir
    from numba.core import cgutils

    assert array_type.layout == "C"
    array = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        last_index = builder.add(index, index.type(LANE_COUNT - 1))
        cgutils.do_boundscheck(context, builder, last_index, array.nitems)
    vector_type = ir.VectorType(context.get_data_type(array_type.dtype), LANE_COUNT)
    return builder.bitcast(builder.gep(array.data, [index]), vector_type.as_pointer())


@intrinsic
def load_lanes(typing_context: Any, array: Any, index: Any) -> Any:
    """Return `array[index : index + LANE_COUNT]`. A float32 array is widened."""
    from numba.core import types

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = builder.load(_get_vector_pointer(context, builder, array, *arguments), align=1)
        return builder.fpext(vector, context.get_value_type(signature.return_type))

    return _create_lanes_type()(array, types.int64), generate_code


@intrinsic
def store_lanes(typing_context: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Set `array[index : index + LANE_COUNT]` to `lanes`, rounded if the array is float32."""
    from numba.core import types

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_vector_pointer(context, builder, array, *arguments[:2])
        builder.store(builder.fptrunc(arguments[2], pointer.type.pointee), pointer, align=1)
        return context.get_dummy_value()

    return types.void(array, types.int64, lanes), generate_code


@intrinsic
def broadcast_to_lanes(typing_context: Any, value: Any) -> Any:
    """Return lanes that all hold `value`."""
    from llvmlite import ir
    from numba.core import types

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_value_type(signature.return_type)(None)
        for lane in range(LANE_COUNT):
            vector = builder.insert_element(vector, arguments[0], ir.IntType(32)(lane))
        return vector

    return _create_lanes_type()(types.float64), generate_code


@intrinsic
def get_lane(typing_context: Any, lanes: Any, index: Any) -> Any:
    """Return the value in the lane `index`."""
    from numba.core import types

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return types.float64(lanes, types.int64), generate_code


def _define_operation(build_result: Callable[[Any, Any, Any], Any]) -> Any:
    """Return an intrinsic on two vectors. `build_result` takes an IR builder and both."""

    def resolve_types(typing_context: Any, first: Any, second: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return build_result(builder, *arguments)

        return first(first, first), generate_code

    return intrinsic(resolve_types)


add_lanes = _define_operation(lambda builder, x, y: builder.fadd(x, y))
subtract_lanes = _define_operation(lambda builder, x, y: builder.fsub(x, y))
multiply_lanes = _define_operation(lambda builder, x, y: builder.fmul(x, y))
# These two return the second operand where either is NaN, which takes one instruction on x86.
min_lanes = _define_operation(
    lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y)
)
max_lanes = _define_operation(
    lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y)
)
