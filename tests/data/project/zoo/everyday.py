"""Each class here has a `predict`. The same text is also run as a script."""

import abc
import collections
import contextlib
import dataclasses
import enum
import functools
import logging
import pathlib
import re
import threading
import typing

import numpy as np

import zoo.parts.maths
from zoo import parts
from zoo.parts import *  # noqa: F403
from zoo.parts.maths import factorial as fact

MEAN = np.full(3, 0.5)
NOTHING = object()
WORD = re.compile(r"\w+")
HOME = pathlib.PurePosixPath("a/b")
LOG = logging.getLogger("zoo")
T = typing.TypeVar("T")


class Helpers:
    def predict(self, x, fallback=NOTHING):
        # A COMMENT THAT STAYS BEHIND
        text = """one
  two # three"""
        LOG.debug("predicting")
        found = WORD.findall(text), HOME.name, fallback is NOTHING
        return float((x - MEAN).sum()), fact(4), found, [float(MEAN[n]) * x for n in range(2)]


class Imports:
    def predict(self, x):
        import zoo.parts.late as late
        from zoo.parts.maths import TABLE

        starred = amplified(x)  # noqa: F405
        return starred, parts.GAIN, zoo.parts.maths.factorial(3), late.shifted(x), TABLE.tolist()


def scaler(factor):
    def scale(x):
        return x * factor

    return scale


class Closures:
    def __init__(self):
        self.steps = [scaler(2), lambda x: x + 1, lambda x: x - 5, functools.partial(fact)]

    def predict(self, x):
        return [step(x) for step in self.steps]


class Base(abc.ABC, typing.Generic[T]):
    __secret = 7

    def __init__(self):
        self.__hidden = 2

    @abc.abstractmethod
    def predict(self, x: T) -> T | None:
        return x * self.__hidden + self.__secret + (lambda: self.__hidden)()


class Mixin:
    __slots__ = ()

    def predict(self, x):
        return super().predict(x) + 1000


class Inheritance(Mixin, Base[int]):
    class Inner:
        size = 4

    def predict(self, x):
        older = super(Inheritance, self).predict(x)
        return super().predict(x), older, self.Inner.size, isinstance(self, Base)


def twice(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@functools.lru_cache(maxsize=None)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@functools.singledispatch
def size(x):
    return x


@size.register
def _(x: str):
    return len(x)


@contextlib.contextmanager
def given(x):
    yield x


class Decorators:
    def __init__(self):
        self.cached = fibonacci

    @functools.cached_property
    def bias(self):
        return 1

    @property
    def scale(self):
        return self._scale

    @scale.setter
    def scale(self, value):
        self._scale = 2 * value

    @staticmethod
    def static(x):
        return -x

    @classmethod
    def name(cls):
        return cls.__name__

    @functools.singledispatchmethod
    def kind(self, x):
        return "any"

    @kind.register
    def _(self, x: int):
        return "int"

    @functools.cache  # noqa: B019
    @twice
    def doubled(self, x):
        return x

    four = functools.partialmethod(doubled, 2)

    def predict(self, x):
        self.scale = x
        with given(size("abc")) as three:
            plain = self.bias, self.scale, self.static(x), self.name(), three, self.cached(20)
        return plain, self.kind(1), self.kind(""), self.doubled(x), self.four()


@dataclasses.dataclass(frozen=True, order=True)
class Shape:
    width: int = 2
    tags: tuple[str, ...] = dataclasses.field(default_factory=lambda: ("a",), repr=False)
    most: typing.ClassVar[int] = 9


@dataclasses.dataclass(slots=True)
class Slotted:
    shape: "Shape"
    depth: int = dataclasses.field(default=1, init=False)


@dataclasses.dataclass(frozen=True)
class Dataclasses(Shape):
    start: dataclasses.InitVar[int] = 0
    _: dataclasses.KW_ONLY
    inner: Slotted | None = dataclasses.field(default_factory=lambda: Slotted(Shape()))

    def __post_init__(self, start):
        object.__setattr__(self, "total", self.width + start)

    def predict(self, x):
        other = dataclasses.replace(self, width=x, start=5)
        try:
            other.width = 0
        except dataclasses.FrozenInstanceError:
            compared = Shape(1) < Shape(2), hash(Shape()) == hash(Shape()), self == other
        return repr(other), other.total, dataclasses.asdict(self), compared, Shape.most


class Planet(enum.Enum):
    EARTH = (6, 2)
    HOME = EARTH
    MARS = (1, 1)

    def __init__(self, mass, radius):
        self.density = mass / radius

    @property
    def title(self):
        return self.name.title()


class Mode(enum.IntFlag):
    READ = enum.auto()
    WRITE = enum.auto()


class Label(str, enum.Enum):
    CAT = "cat"

    @classmethod
    def _missing_(cls, value):
        return cls.CAT


class Enums:
    def __init__(self):
        self.planet, self.mode = Planet.EARTH, Mode.READ | Mode.WRITE

    def predict(self, x):
        planet = self.planet is Planet.HOME, self.planet.density, Planet.MARS.title
        return planet, int(self.mode), Mode.READ in self.mode, Label("dog") == "cat"


Point = collections.namedtuple("Point", "x y", defaults=[7])


class Span(typing.NamedTuple):
    start: int
    stop: int = 10

    def length(self):
        return self.stop - self.start


class Row(typing.TypedDict):
    name: str


class Tuples:
    def __init__(self):
        self.span = Span(4)

    def predict(self, x):
        span = self.span._replace(start=x)
        return repr(Point(x)), span.length(), span._asdict(), type(span) is Span, Row(name="a")


LAYERS = {}


class Registered(type):
    def __init__(cls, name, bases, namespace, **options):
        super().__init__(name, bases, namespace)
        LAYERS[name] = cls


class Layer(metaclass=Registered):
    kinds: typing.ClassVar = []

    def __init_subclass__(cls, *, factor):
        cls.factor = factor
        Layer.kinds.append(cls)

    def sibling(self, name):
        return LAYERS[name]()


class Double(Layer, factor=2):
    pass


class Registries(Layer, factor=3):
    def predict(self, x):
        kinds = [cls.factor for cls in self.kinds]
        return self.sibling("Double").factor, kinds, LAYERS["Registries"] is type(self)


class SetLater:
    def predict(self, x):
        return self.extra(x) + self.offset


SetLater.extra = lambda self, x: 10 * x
SetLater.offset = 3


class Twice:
    def predict(self, x):
        return x + 1


class Twice(Twice):
    def predict(self, x):
        return 2 * super().predict(x)


CALLS = 0


class Statements:
    def predict(self, x):
        global CALLS
        CALLS += 1

        class Local:
            value = MEAN[0]

        def numbers():
            yield from range(x)

        match x:
            case int(n) if (half := n / 2) > 0:
                shown = f"{half:.1f} {x!r:>{x}}"
        return float(Local.value), list(numbers()), shown, threading.active_count() > 0


def models():
    classes = Helpers, Imports, Closures, Inheritance, Decorators, Dataclasses, Enums, Tuples
    return {cls.__name__: cls() for cls in (*classes, Registries, SetLater, Twice, Statements)}
