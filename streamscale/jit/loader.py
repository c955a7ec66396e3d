"""Turns a kernel's machine code into a Python function, without importing numba.

That import would be a third of a small job. The code needs only LLVM's linker and two of numba's
extension modules. Those are private, so pyproject.toml admits only the releases that CI tests.
"""

import builtins
import ctypes
import sys
from collections.abc import Callable
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any, NamedTuple, cast

import llvmlite.binding as llvm


class MachineCode(NamedTuple):
    object_file: bytes
    entry_symbol: str
    """The function that unpacks Python's arguments and runs the kernel."""
    environment_symbol: str
    """The pointer through which that function finds `constants`."""
    constants: list[Any]


def extract_machine_code(compile_result: Any) -> MachineCode:
    """Return the machine code in numba's `CompileResult`."""
    descriptor = compile_result.fndesc
    if compile_result.library.has_dynamic_globals:
        raise TypeError(f"{descriptor.qualname} embeds a memory address; pass it as an argument")
    return MachineCode(
        object_file=compile_result.library._get_compiled_object(),
        entry_symbol=descriptor.llvm_cpython_wrapper_name,
        environment_symbol=descriptor.env_name,
        constants=list(compile_result.environment.consts),
    )


def load_machine_code(code: MachineCode, function: Callable[..., Any]) -> Callable[..., Any]:
    """Link `code`, which was compiled from `function`, and return it as a Python callable."""
    engine = _link_object_file(code.object_file)
    dynfunc = import_numba_module("_dynfunc")
    environment = dynfunc.Environment(function.__globals__)
    environment.consts.extend(code.constants)
    pointer_address = engine.get_global_value_address(code.environment_symbol)
    ctypes.c_void_p.from_address(pointer_address).value = id(environment)
    entry_address = engine.get_function_address(code.entry_symbol)
    native_function = dynfunc.make_function(
        sys.modules[__name__], function.__name__, "", entry_address, environment, engine
    )
    return cast(Callable[..., Any], native_function)


@cache
def import_numba_module(name: str) -> Any:
    """Import `numba.<name>` without running the package's `__init__`."""
    package_spec: Any = find_spec("numba")
    spec: Any = PathFinder.find_spec(f"numba.{name}", package_spec.submodule_search_locations)
    if spec.name in sys.modules:
        return sys.modules[spec.name]
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    # If it stayed registered, a later `import numba` would not bind it as an attribute.
    sys.modules.pop(spec.name, None)
    return module


def _link_object_file(object_file: bytes) -> Any:
    """Return a new execution engine, since kernels from different runs may reuse a symbol."""
    _initialize_linker()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    empty_module = llvm.parse_assembly("")
    engine = llvm.create_mcjit_compiler(empty_module, machine)
    engine.remove_module(empty_module)  # compiling it would take longer than all the rest
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    return engine


@cache
def _initialize_linker() -> None:
    """Register with LLVM the symbols that importing numba would."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.add_symbol("_Py_NoneStruct", id(None))
    for name, value in vars(builtins).items():
        if isinstance(value, type) and issubclass(value, BaseException):
            llvm.add_symbol(f"PyExc_{name}", id(value))
    for module_name in ("_helperlib", "_dynfunc"):
        for name, address in import_numba_module(module_name).c_helpers.items():
            llvm.add_symbol(f"numba_{name}", address)
