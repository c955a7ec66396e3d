"""`fast_dataclass` behaves as `dataclass` does, apart from enforcing `frozen` at run time."""

import inspect
from dataclasses import dataclass, field, replace

import pytest

from streamscale.fast_dataclasses import fast_dataclass


def define_class(decorator):
    @decorator
    class Point:
        x: int
        secret: str = field(default="", repr=False)
        cache: object = field(default=None, compare=False)

    return Point


def describe_behavior(cls):
    point = cls(x=1, secret="a")
    others = [replace(point, cache=[]), replace(point, x=2), replace(point, secret="b"), (1, "a")]
    has_equal_hash = cls.__hash__ and hash(point) == hash(others[0])
    return repr(point), [point == other for other in others], has_equal_hash


@pytest.mark.parametrize(
    "settings", [{}, {"eq": False}, {"slots": True}, {"frozen": False, "kw_only": True}]
)
def test_decorator_matches_dataclass(settings):
    expected = describe_behavior(define_class(dataclass(**{"frozen": True} | settings)))
    assert describe_behavior(define_class(fast_dataclass(**settings))) == expected


def test_decorator_keeps_methods_of_the_class():
    @fast_dataclass
    class Secret:
        value: str

        def __repr__(self):
            return "hidden"

    assert repr(Secret("a")) == "hidden"


@pytest.mark.parametrize("decorator", [dataclass, fast_dataclass])
def test_initializer_handles_every_kind_of_field(decorator):
    @decorator
    class Base:
        label: str = field(default="base", kw_only=True)
        x: int

        def __post_init__(self):
            self.doubled = 2 * self.x

    @decorator
    class Derived(Base):
        items: list = field(default_factory=list)

    assert vars(Derived(1)) == {"label": "base", "x": 1, "items": [], "doubled": 2}
    assert vars(Base(2, label="a")) == {"label": "a", "x": 2, "doubled": 4}
    assert Derived(1).items is not Derived(1).items
    assert list(inspect.signature(Derived).parameters) == ["x", "items", "label"]
    with pytest.raises(TypeError, match="Derived"):
        Derived(1, [], "a")
