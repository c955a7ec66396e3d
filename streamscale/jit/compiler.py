"""The decorators that define kernels. numba is imported only when one has to be compiled."""

import inspect
import threading
from collections.abc import Callable, Hashable
from functools import cache, cached_property, update_wrapper
from operator import attrgetter
from typing import Any, cast

import numpy as np

from streamscale.jit import loader
from streamscale.jit.cache import KernelCache
from streamscale.messages import log_compilation_once

int64 = cast(Callable[[Any], int], np.int64)
"""Widens an integer. Around a constant, it prevents numba from specializing a callee on it."""

uint64 = np.uint64
"""Casts an index. numba omits its check for negative indices if the type is unsigned."""

_COMPILER_FLAGS = {
    # Without fastmath, sums and quotients have the same bits on every processor.
    "fastmath": False,
    "error_model": "numpy",
    # Without numba's runtime, slices cost no reference count and the code runs without numba.
    "_nrt": False,
    "no_cfunc_wrapper": True,
}

_get_array_key = attrgetter("dtype", "ndim", "flags.num")
_format_dtype = cache(str)  # NumPy is slow to format a record dtype

_load_lock = threading.RLock()
_unregistered_subroutines: list[Callable[..., Any]] = []


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls with arrays, numbers and tuples. It releases the GIL."""
    return cast(Function, Kernel(function, nogil=True))


def gil_holding_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel that runs for microseconds, less than it takes to reacquire the GIL."""
    return cast(Function, Kernel(function, nogil=False))


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call."""
    _unregistered_subroutines.append(function)
    return function


def intrinsic(function: Callable[..., Any]) -> Any:
    """Apply `numba.extending.intrinsic` lazily. `function` must import numba in its body."""
    return _LazyIntrinsic(function)


class Kernel:
    """A function that loads or compiles machine code for each signature that it is called with."""

    def __init__(self, function: Callable[..., Any], nogil: bool) -> None:
        update_wrapper(self, function)
        self.py_func = function
        self._nogil = nogil
        self._parameter_count = function.__code__.co_argcount
        self._cache = KernelCache(function)
        self._function_by_signature: dict[str, Callable[..., Any]] = {}
        self._function_by_dispatch_key: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != self._parameter_count:
            bound_arguments = inspect.signature(self.py_func).bind(*args, **kwargs)
            bound_arguments.apply_defaults()
            args = bound_arguments.args
        # Arrays are handled inline, which saves a Python call for most arguments.
        dispatch_key = tuple(
            [_get_array_key(a) if type(a) is np.ndarray else _get_dispatch_key(a) for a in args]
        )
        function = self._function_by_dispatch_key.get(dispatch_key)
        if function is None:
            function = self._load_function(args)
            self._function_by_dispatch_key[dispatch_key] = function
        return function(*args)

    def __reduce__(self) -> str:
        return self.py_func.__qualname__

    def _load_function(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        """Return the native function for the types of `args`, compiling it on a cache miss."""
        signature = _format_type(args)
        with _load_lock:
            if signature not in self._function_by_signature:
                code = self._cache.load_code(signature)
                if code is None:
                    code = self._compile_code(args)
                    self._cache.save_code(signature, code)
                function = loader.load_machine_code(code, self.py_func)
                self._function_by_signature[signature] = function
            return self._function_by_signature[signature]

    def _compile_code(self, args: tuple[Any, ...]) -> loader.MachineCode:
        log_compilation_once()
        import numba.extending

        while _unregistered_subroutines:
            numba.extending.register_jitable(**_COMPILER_FLAGS)(_unregistered_subroutines.pop())
        argument_types = tuple(map(numba.typeof, args))
        self._dispatcher.compile(argument_types)
        return loader.extract_machine_code(self._dispatcher.overloads[argument_types])

    @cached_property
    def _dispatcher(self) -> Any:
        import numba

        return numba.njit(nogil=self._nogil, **_COMPILER_FLAGS)(self.py_func)

    @property
    def _numba_type_(self) -> Any:
        """The type that numba looks up when another kernel calls this one."""
        return self._dispatcher._numba_type_


def _get_dispatch_key(value: Any) -> object:
    """Return a key that determines numba's type for `value`, and is fast to compute.

    Several keys may correspond to one type.
    """
    if value is None:
        return None
    if isinstance(value, np.ndarray):
        return _get_array_key(value)
    if isinstance(value, int | float):
        return type(value)
    if isinstance(value, tuple):
        return type(value), *map(_get_dispatch_key, value)
    if isinstance(value, np.generic):
        return value.dtype
    return _format_type(value)


def _format_type(value: Any) -> str:
    """Return a name for numba's type of `value` that is the same in every process."""
    if isinstance(value, tuple):
        return f"{type(value).__name__}({', '.join(map(_format_type, value))})"
    if isinstance(value, np.ndarray):
        return _format_array_type(value)
    if isinstance(value, np.generic) or type(value) in (bool, int, float):
        return str(np.asarray(value).dtype)
    if value is None or isinstance(value, bytes | bytearray):
        return type(value).__name__
    raise TypeError(f"a kernel takes arrays, numbers and tuples of them, not {type(value)}")


def _format_array_type(array: np.ndarray[Any, Any]) -> str:
    if array.flags.c_contiguous:
        layout = "C"
    elif array.flags.f_contiguous:
        layout = "F"
    else:
        layout = "strided"
    if not array.flags.writeable:
        layout += " readonly"
    return f"{_format_dtype(array.dtype)}[{array.ndim} {layout}]"


class _LazyIntrinsic:
    """Registers an intrinsic with numba when a kernel that calls it is first compiled."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @cached_property
    def _numba_type_(self) -> Any:
        import numba.extending
        from numba.core.registry import cpu_target

        # numba has only a weak reference to the intrinsic.
        self._intrinsic = numba.extending.intrinsic(self._function)
        cpu_target.typing_context.refresh()
        return cpu_target.typing_context.resolve_value_type(self._intrinsic)


@intrinsic
def allocate_on_stack(typing_context: Any, length: Any, scalar_type: Any) -> Any:
    """Allocate a vector on the calling kernel's stack, as in `allocate_on_stack(4, np.int64)`.

    `length` must be a compile-time constant.
    """
    from numba.core import cgutils, types

    if not isinstance(length, types.IntegerLiteral):
        return None
    array_type = types.Array(scalar_type.dtype, 1, "C")

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        item_type = context.get_data_type(scalar_type.dtype)
        item_size = context.get_constant(types.intp, context.get_abi_sizeof(item_type))
        data = cgutils.alloca_once(builder, item_type, length.literal_value)
        array = context.make_array(array_type)(context, builder)
        context.populate_array(
            array, data=data, shape=args[:1], strides=[item_size], itemsize=item_size, meminfo=None
        )
        return array._getvalue()

    return array_type(length, scalar_type), generate_code
