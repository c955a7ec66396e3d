"""`fast_dataclass`, the decorator of the package's internal dataclasses.

`dataclass(frozen=True)` compiles six methods for each class, which over all classes took a fifth
of a small job. `fast_dataclass` compiles only `__init__`, when the first instance is created.
"""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from operator import attrgetter
from typing import Any, dataclass_transform, overload


@overload
def fast_dataclass[T](cls: type[T], /) -> type[T]: ...
@overload
def fast_dataclass[T](
    *, frozen: bool = True, eq: bool = True, kw_only: bool = False, slots: bool = False
) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def fast_dataclass(
    cls: type | None = None,
    /,
    *,
    frozen: bool = True,
    eq: bool = True,
    kw_only: bool = False,
    slots: bool = False,
) -> Any:
    """Make a class a dataclass. The parameters are those of `dataclass`.

    `frozen` is the default, and mypy enforces it; at run time it only makes instances hashable.
    Classes that users receive are therefore declared with `dataclass(frozen=True)`.
    """

    def decorate_class(cls: type) -> type:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would format its signature
        cls = dataclass(cls, init=False, repr=False, eq=False, kw_only=kw_only, slots=slots)
        methods: dict[str, Any] = {"__init__": _LazyInitializer(cls), "__repr__": _format_instance}
        if eq:
            methods |= _build_equality_methods(cls, is_hashable=frozen)
        for name, method in methods.items():
            if vars(cls).get(name) is None:
                setattr(cls, name, method)
        return cls

    return decorate_class if cls is None else decorate_class(cls)


class _LazyInitializer:
    """A descriptor that replaces itself with the `__init__` of a dataclass on first access."""

    def __init__(self, cls: type) -> None:
        self._class: Any = cls

    def __get__(self, instance: object, owner: type) -> Any:
        initializer = _compile_initializer(self._class)
        self._class.__init__ = initializer
        return initializer.__get__(instance, owner)


def _compile_initializer(cls: type) -> Callable[..., None]:
    """Return the `__init__` that `dataclass` would generate. `InitVar` is not supported."""
    namespace: dict[str, Any] = {"__name__": cls.__module__, "MISSING": MISSING}
    positional_parameters = ["self"]
    keyword_parameters: list[str] = []
    statements = []
    for item in fields(cls):
        parameter = value = item.name
        default_name = f"_default_{item.name}"
        if item.default_factory is not MISSING:
            namespace[default_name] = item.default_factory
            parameter += "=MISSING"
            value = f"{default_name}() if {value} is MISSING else {value}"
        elif item.default is not MISSING:
            namespace[default_name] = item.default
            parameter += f"={default_name}"
        (keyword_parameters if item.kw_only else positional_parameters).append(parameter)
        statements.append(f"self.{item.name} = {value}")
    if hasattr(cls, "__post_init__"):
        statements.append("self.__post_init__()")

    parameters = positional_parameters
    if keyword_parameters:
        parameters += ["*", *keyword_parameters]
    exec(f"def __init__({', '.join(parameters)}): {'; '.join(statements) or 'pass'}", namespace)
    initializer: Callable[..., None] = namespace["__init__"]
    initializer.__qualname__ = f"{cls.__qualname__}.__init__"
    return initializer


def _build_equality_methods(cls: type, *, is_hashable: bool) -> dict[str, Any]:
    """Return `__eq__` and `__hash__`, which use the class and the fields with `compare=True`."""
    get_key = attrgetter("__class__", *(item.name for item in fields(cls) if item.compare))

    def is_equal(self: object, other: object) -> Any:
        if type(other) is not type(self):
            return NotImplemented
        return get_key(self) == get_key(other)

    def compute_hash(self: object) -> int:
        return hash(get_key(self))

    return {"__eq__": is_equal, "__hash__": compute_hash if is_hashable else None}


def _format_instance(self: Any) -> str:
    arguments = (f"{item.name}={getattr(self, item.name)!r}" for item in fields(self) if item.repr)
    return f"{type(self).__qualname__}({', '.join(arguments)})"
