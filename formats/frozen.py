"""`@frozen`: a frozen dataclass with slots that is quick to define and make. `@interned`: one that is quick to compare.

The standard decorator compiles six functions for each class. With some sixty IR classes that was a
third of the time that a pass takes to start. This one compiles one, and only once it is needed.
Only the type checker refuses to assign to its fields: a guard at run time would slow the making of every record.
"""

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, fields
from operator import attrgetter
from threading import RLock
from typing import Any, Generic, NoReturn, TypeVar, dataclass_transform
from weakref import ref

T = TypeVar("T")

# So many interned records may be added before the dead ones are looked for.
_LEAST_ROOM = 1 << 16


def _refuse(self: object, name: str, value: object = None) -> NoReturn:
    raise FrozenInstanceError(f"cannot assign to field {name!r}")


def _repr(self: Any) -> str:
    return f"{type(self).__name__}({', '.join([f'{name}={getattr(self, name)!r}' for name in self.__match_args__])})"


def _kept_repr(self: object) -> str:
    known: dict[str, str] = vars(self)
    return known.get("_repr") or known.setdefault("_repr", _repr(self))


def _reduce(self: Any) -> tuple[type, tuple[object, ...]]:
    return type(self), tuple(getattr(self, name) for name in self.__match_args__)


def _first_init(self: Any, /, *arguments: object, **keywords: object) -> None:
    cls, names = type(self), self.__match_args__
    scope: dict[str, Any] = {}
    body = "; ".join(f"self.{name} = {name}" for name in names)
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
    made.__eq__ = lambda self, other: values(self) == values(other) if type(other) is made else NotImplemented
    made.__hash__ = lambda self: hash(values(self))
    return made  # type: ignore[no-any-return]


class _Interned:
    """Every interned record, by its class and values. A `WeakValueDictionary` takes several times as long to ask."""

    def __init__(self) -> None:
        self.references: dict[tuple[Any, ...], ref[object]] = {}
        self._lock, self._room = RLock(), _LEAST_ROOM

    def added(self, key: tuple[Any, ...]) -> object:
        vars(record := object.__new__(key[0])).update(zip(key[0].__match_args__, key[1:], strict=True))
        with self._lock:
            # Another thread may have added it since this one looked.
            if (known := self.references.get(key)) and (other := known()):
                return other
            self.references[key] = ref(record)
            if len(self.references) > self._room:
                self.sweep()
        return record

    def sweep(self) -> None:
        """Drops the keys of dead records. The newest go first, because they keep their parts alive."""
        with self._lock:
            keys = list(self.references)
            while keys:
                if self.references[key := keys.pop()]() is None:
                    del self.references[key]
            self._room = 2 * len(self.references) + _LEAST_ROOM


INTERNED = _Interned()


@dataclass_transform(frozen_default=True)
def interned(cls: type[T]) -> type[T]:
    """Equal records are one object, so they compare and hash by their address, and share what is `kept` in them."""
    cls.__doc__ = cls.__doc__ or cls.__name__
    made: Any = dataclass(init=False, repr=False, eq=False)(cls)
    names = ", ".join(made.__match_args__)
    scope: dict[str, Any] = {"find": INTERNED.references.get, "added": INTERNED.added}
    exec(f"def __new__(cls, {names}): return (known := find(key := (cls, {names}))) and known() or added(key)", scope)
    scope["__new__"].__defaults__ = tuple(field.default for field in fields(made) if field.default is not MISSING)
    made.__new__, made.__reduce__ = staticmethod(scope["__new__"]), _reduce
    made.__repr__, made.is_interned = vars(made).get("__repr__", _kept_repr), True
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
