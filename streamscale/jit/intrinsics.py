"""Features of the processor and of LLVM for which numba has no public function."""

from typing import Any

from streamscale.jit.compiler import intrinsic

MASK_BITS = 64


@intrinsic
def match_bytes(typing_context: Any, text: Any, offset: Any, byte: Any) -> Any:
    """Return a uint64 whose bit `i` is set if `text[offset + i]` is the low byte of `byte`."""
    from llvmlite import ir
    from numba.core import cgutils, types

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, offset, byte = arguments
        array = context.make_array(text)(context, builder, array)
        if context.enable_boundscheck:
            last_index = builder.add(offset, offset.type(MASK_BITS - 1))
            cgutils.do_boundscheck(context, builder, last_index, array.nitems)
        vector_type = ir.VectorType(ir.IntType(8), MASK_BITS)
        address = builder.bitcast(builder.gep(array.data, [offset]), vector_type.as_pointer())
        byte = builder.trunc(byte, ir.IntType(8))
        first_lane = builder.insert_element(vector_type(None), byte, ir.IntType(32)(0))
        lane_indices = ir.VectorType(ir.IntType(32), MASK_BITS)(None)
        pattern = builder.shuffle_vector(first_lane, first_lane, lane_indices)
        is_equal = builder.icmp_unsigned("==", builder.load(address, align=1), pattern)
        return builder.bitcast(is_equal, ir.IntType(MASK_BITS))

    return types.uint64(text, types.int64, types.int64), generate_code


@intrinsic
def count_trailing_zeros(typing_context: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of a uint64, or 64 if it is 0."""
    from numba.core import cgutils, types

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.uint64), generate_code


@intrinsic
def count_leading_zeros(typing_context: Any, word: Any) -> Any:
    """Return the number of bits above the highest set bit of a uint64."""
    from numba.core import cgutils, types

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctlz(arguments[0], cgutils.false_bit)

    return types.int64(types.uint64), generate_code


@intrinsic
def multiply_high(typing_context: Any, left: Any, right: Any) -> Any:
    """Return the upper 64 bits of the product of two uint64."""
    from llvmlite import ir
    from numba.core import types

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide_type = ir.IntType(128)
        product = builder.mul(*(builder.zext(factor, wide_type) for factor in arguments))
        return builder.trunc(builder.lshr(product, wide_type(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), generate_code


@intrinsic
def force_inlining(typing_context: Any) -> Any:
    """Make LLVM inline the subroutine that calls this, if it would judge it too large."""
    from numba.core import types

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.function.attributes.add("alwaysinline")
        return context.get_dummy_value()

    return types.void(), generate_code
