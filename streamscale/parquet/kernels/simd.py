"""An intrinsic that unpacks eight bit-packed values. Loops this short are not auto-vectorized."""

from typing import Any

from streamscale.jit.compiler import intrinsic


@intrinsic
def unpack_eight_values(
    typing_context: Any, out: Any, start: Any, low: Any, high: Any, bit_width: Any, mask: Any
) -> Any:
    """Store four values from the word `low`, then four from `high`, in `out[start : start + 8]`.

    Value `i` of a word is `(word >> i * bit_width) & mask`. All arguments but `out` are uint64.
    LLVM lowers the vector operations to whichever instructions the processor has.
    """
    from llvmlite import ir
    from numba.core import cgutils, types

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # The outer parameters are numba types. These are the corresponding LLVM values.
        array, start, low, high, bit_width, mask = arguments
        array = context.make_array(out)(context, builder, array)
        if context.enable_boundscheck:
            last_index = builder.add(start, start.type(7))
            cgutils.do_boundscheck(context, builder, last_index, array.nitems)
        word_vector_type = ir.VectorType(ir.IntType(64), 8)
        output_vector_type = ir.VectorType(context.get_data_type(out.dtype), 8)

        def build_vector(elements: list[Any]) -> Any:
            vector = word_vector_type(None)
            for index, element in enumerate(elements):
                vector = builder.insert_element(vector, element, ir.IntType(32)(index))
            return vector

        shifts = builder.mul(build_vector([bit_width] * 8), word_vector_type([0, 1, 2, 3] * 2))
        values = builder.lshr(build_vector([low] * 4 + [high] * 4), shifts)
        values = builder.and_(values, build_vector([mask] * 8))
        values = builder.trunc(values, output_vector_type)
        address = builder.gep(array.data, [start])
        builder.store(values, builder.bitcast(address, output_vector_type.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.void(out, *[types.uint64] * 5), generate_code
