"""`@frozen`: a frozen dataclass with slots that is quick to define.

The standard decorator compiles six functions for each class. With some sixty IR classes that was a
third of the time that a pass takes to start. This one compiles one, and only once it is needed.
"""

from dataclasses import MISSING, FrozenInstanceError, dataclass, fields
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, dataclass_transform

T = TypeVar("T")


def _refuse(self: object, name: str, value: object = None) -> NoReturn:
    raise FrozenInstanceError(f"cannot assign to field {name!r}")


def _repr(self: Any) -> str:
    return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self.__match_args__)})"


def _reduce(self: Any) -> tuple[type, tuple[object, ...]]:
    return type(self), tuple(getattr(self, name) for name in self.__match_args__)


def _first_init(self: Any, /, *arguments: object, **keywords: object) -> None:
    cls, names = type(self), self.__match_args__
    scope = {f"set_{name}": getattr(cls, name).__set__ for name in names}
    body = "; ".join(f"set_{name}(self, {name})" for name in names)
    exec(f"def __init__(self, {', '.join(names)}): {body or 'pass'}", scope)
    scope["__init__"].__defaults__ = tuple(field.default for field in fields(cls) if field.default is not MISSING)
    cls.__init__ = scope["__init__"]
    self.__init__(*arguments, **keywords)


@dataclass_transform(frozen_default=True)
def frozen(cls: type[T]) -> type[T]:
    """Defaults must be plain values, and the class takes no subclasses."""
    # Without a docstring, `dataclass` would make one by inspecting the signature.
    cls.__doc__ = cls.__doc__ or cls.__name__
    made: Any = dataclass(init=False, repr=False, eq=False, slots=True)(cls)
    values = attrgetter(*made.__match_args__ or ["__class__"])
    made.__init__, made.__repr__, made.__reduce__ = _first_init, _repr, _reduce
    made.__setattr__ = made.__delattr__ = _refuse
    made.__eq__ = lambda self, other: values(self) == values(other) if type(other) is made else NotImplemented
    made.__hash__ = lambda self: hash(values(self))
    return made  # type: ignore[no-any-return]
