"""`@frozen`: a frozen dataclass with slots that is quick to define. `@interned`: one that is quick to compare.

The standard decorator compiles six functions for each class. With some sixty IR classes that was a
third of the time that a pass takes to start. This one compiles one, and only once it is needed.
"""

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, fields
from operator import attrgetter
from threading import RLock
from typing import Any, Generic, NoReturn, TypeVar, dataclass_transform
from weakref import WeakValueDictionary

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


_interning = RLock()


@dataclass_transform(frozen_default=True)
def interned(cls: type[T]) -> type[T]:
    """Equal records are one object, so they compare and hash by their address, and share what is `kept` in them."""
    cls.__doc__ = cls.__doc__ or cls.__name__
    made: Any = dataclass(init=False, repr=False, eq=False)(cls)
    names, alive = made.__match_args__, WeakValueDictionary[tuple[object, ...], T]()

    def added(values: tuple[object, ...]) -> T:
        vars(record := object.__new__(cls)).update(zip(names, values, strict=True))
        with _interning:
            return alive.setdefault(values, record)

    scope: dict[str, Any] = {"find": alive.get, "added": added}
    exec(f"def __new__(cls, {', '.join(names)}): return find(key := ({', '.join(names)},)) or added(key)", scope)
    scope["__new__"].__defaults__ = tuple(field.default for field in fields(made) if field.default is not MISSING)
    made.__new__, made.__reduce__ = staticmethod(scope["__new__"]), _reduce
    made.__repr__ = vars(made).get("__repr__", _repr)
    made.__setattr__ = made.__delattr__ = _refuse
    return cls


class kept(Generic[T]):
    """`functools.cached_property` without its lock, which before Python 3.12 costs more than most of these values."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, record: Any, owner: type | None = None) -> T:
        if record is None:
            return self  # type: ignore[return-value]
        value = record.__dict__[self.compute.__name__] = self.compute(record)
        return value
