"""Type checks that do not import the library that defines the type."""

import sys


def is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Return `isinstance(value, module.Class)`, or False if the module is not yet imported."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")
