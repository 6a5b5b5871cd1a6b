"""Take a class apart into what every Python understands, and put it together again.

What a generator wrote, as for a dataclass, an enum or a pydantic model, differs from one Python to
the next. It is left out, and the generator writes it again.
"""

import abc
import collections
import contextlib
import dataclasses
import enum
import inspect
import types
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpupickle.imports import imported
from gpupickle.patching import original_of
from gpupickle.stored_code.absent import is_absent
from gpupickle.stored_code.own import is_written_by_user
from gpupickle.stored_code.source import source_of

MADE_BY_A_CALL = "named tuple", "typed dict"  # the kinds that need no bases

# Python writes these itself, or `save` stores them in its own way.
_NOT_ATTRIBUTES = {
    *("__dict__", "__weakref__", "__module__", "__slotnames__", "_abc_impl", "__firstlineno__"),
    *("__static_attributes__", "__classdictcell__", "__annotations__", "__annotations_cache__"),
    *("__annotate__", "__annotate_func__", "__pydantic_parent_namespace__", "__signature__"),
}
_FOR_TYPE_CHECKERS = "__orig_bases__", "__parameters__", "__type_params__"
_named_tuple: Any = collections.namedtuple
_SLOTS = types.MemberDescriptorType, types.GetSetDescriptorType
_DATACLASS_OPTIONS = "init", "repr", "eq", "order", "unsafe_hash", "frozen"
_FIELD_OPTIONS = "init", "repr", "hash", "compare", "kw_only"
_FIELD_VALUES = "default", "default_factory", "metadata"
_FIELD_KINDS = {"_FIELD_CLASSVAR": typing.ClassVar, "_FIELD_INITVAR": dataclasses.InitVar}
_BUILT_BY_PYDANTIC = "core_schema", "validator", "serializer", "setattr_handlers", "complete"


class Parts(NamedTuple):
    """A class, apart from its name, bases and annotations. See docs/format.rst."""

    kind: str
    members: dict[str, Any]  # what it must be made with: an enum's values, a tuple's fields
    attributes: dict[str, Any]  # a key such as "size=default" is for the generator
    options: dict[str, Any]  # plain data, also for the generator


def parts_of(cls: Any) -> Parts:
    attributes = {
        name: original_of(value)
        for name, value in vars(cls).items()
        if name not in _NOT_ATTRIBUTES and not (type(value) in _SLOTS and value.__objclass__ is cls)
    }
    if issubclass(cls, enum.Enum):
        return _of_enum(cls, attributes)
    if tuple in cls.__bases__ and "_field_defaults" in attributes:
        return _of_named_tuple(cls, attributes)
    if "__dataclass_params__" in attributes:
        return _of_dataclass(cls, attributes)
    if (
        issubclass(cls, imported("pydantic.main", "BaseModel") or ())
        and "model_config" in attributes
    ):
        built = [f"__pydantic_{name}__" for name in _BUILT_BY_PYDANTIC]
        return Parts("pydantic", {}, {k: v for k, v in attributes.items() if k not in built}, {})
    return Parts("typed dict" if typing.is_typeddict(cls) else "class", {}, attributes, {})


def _is_users(value: Any) -> bool:
    function = getattr(value, "__func__", value)
    return type(function) is types.FunctionType and is_written_by_user(function)


def _of_enum(cls: Any, attributes: dict[str, Any]) -> Parts:
    members = cls.__members__
    kept = {
        name: value
        for name, value in attributes.items()
        if name not in members
        and name not in ("__new__", "_new_member_", "__new_member__")
        and (not name[0] == name[-1] == "_" or name == "__doc__" or _is_users(value))
    }
    for name, member in members.items():  # such as its `__init__` has set
        own = {key: value for key, value in vars(member).items() if not key[0] == key[-1] == "_"}
        kept |= {f"{key}={name}": value for key, value in own.items()}
    return Parts("enum", {name: member._value_ for name, member in members.items()}, kept, {})


def _of_named_tuple(cls: Any, attributes: dict[str, Any]) -> Parts:
    generated = {*cls._fields, "__new__", "__orig_bases__", "_field_defaults"}
    kept = {
        name: value
        for name, value in attributes.items()
        if name not in generated and (name not in vars(Parts) or _is_users(value))
    }
    defaults = zip(reversed(cls._fields), reversed(cls.__new__.__defaults__ or ()), strict=False)
    kept |= {f"{name}=default": value for name, value in defaults}
    return Parts("named tuple", dict.fromkeys(cls._fields), kept, {})


def _of_dataclass(cls: Any, attributes: dict[str, Any]) -> Parts:
    chosen, fields = attributes.pop("__dataclass_params__"), attributes.pop("__dataclass_fields__")
    kept = {name: value for name, value in attributes.items() if not _is_generated(name, value)}
    if str(cls.__doc__).startswith(f"{cls.__name__}("):  # which shows the defaults
        kept["__doc__"] = cls.__name__
    for field in fields.values():
        values = {key: getattr(field, key) for key in _FIELD_VALUES}
        values["metadata"] = dict(field.metadata) or dataclasses.MISSING
        kept |= {f"{field.name}={k}": v for k, v in values.items() if v is not dataclasses.MISSING}
    options = {name: getattr(chosen, name) for name in _DATACLASS_OPTIONS}
    options["fields"] = [
        (name, field._field_type.name, {key: _option(field, key) for key in _FIELD_OPTIONS})
        for name, field in fields.items()
    ]
    return Parts("dataclass", {}, kept, options)


def _option(field: Any, name: str) -> Any:
    return False if getattr(field, name) is dataclasses.MISSING else getattr(field, name)


def _is_generated(name: str, value: Any) -> bool:
    """Whether `dataclasses` wrote a method."""
    if name == "__replace__" and getattr(value, "__module__", "") == "dataclasses":
        return True
    if not (name.endswith("__") and type(value) is types.FunctionType):
        return False
    code = getattr(value, "__wrapped__", value).__code__
    is_nested = code.co_filename == "<string>" and code.co_flags & inspect.CO_NESTED
    maker = getattr(code, "co_qualname", "__create_fn__")  # which Python 3.10 does not tell
    return bool(is_nested) and "__create_fn__" in maker and source_of(code) is None


def virtual_subclasses(cls: type) -> list[type]:
    """The classes that were registered with an abstract one."""
    registry = abc._get_dump(cls)[0] if isinstance(cls, abc.ABCMeta) else ()  # type: ignore[attr-defined]
    return [each for reference in registry if (each := reference())]


# Putting it together


def make_class(
    kind: str, module: str, qualname: str, name: str, meta: Any, bases: Any, members: Any
) -> Any:
    """An empty class. `meta` is None if the bases imply it."""
    for lacking in filter(is_absent, (meta, *bases)):
        lacking._fail()
    cls: Any
    if kind == "named tuple":
        cls = _named_tuple(name, list(members), rename=True)
    elif kind == "typed dict":
        cls = types.new_class(name, (typing.TypedDict,))
    else:
        meta, namespace, _ = types.prepare_class(name, bases, {"metaclass": meta} if meta else {})
        plain = {"__orig_bases__": ()} if typing.Generic in bases else {}
        for key, value in {"__module__": module, **plain, **members}.items():
            namespace[key] = value
        # What the user's hooks did to the class is among its attributes, and in their registries.
        with _without_users_hooks(*meta.__mro__, *(each for b in bases for each in b.__mro__)):
            cls = meta(name, bases, namespace)
    cls.__module__, cls.__qualname__ = module, qualname
    return cls


@contextlib.contextmanager
def _without_users_hooks(*classes: type) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for cls in classes:
            is_maker = issubclass(cls, type | enum.Enum)
            for name in ("__new__", "__init__") if is_maker else ("__init_subclass__",):
                if _is_users(hook := vars(cls).get(name)):
                    undo.callback(type.__setattr__, cls, name, hook)
                    type.__delattr__(cls, name)
        yield


def fill_class(cls: Any, state: tuple[Any, ...]) -> None:
    kind, attributes, options, hints, registered = state
    given = {name: value for name, value in attributes.items() if "=" not in name}
    given = {k: v for k, v in given.items() if not (k in _FOR_TYPE_CHECKERS and is_absent(v))}
    for_generator = {tuple(k.split("=", 1)): v for k, v in attributes.items() if "=" in k}
    _set(cls, given)
    if kind == "dataclass":
        _generate_dataclass(cls, given, for_generator, hints, **options)
    elif kind == "enum":
        for (name, member), value in for_generator.items():
            vars(cls[member])[name] = value
    elif kind == "named tuple":
        names = [name for name in cls._fields if (name, "default") in for_generator]
        cls._field_defaults = {name: for_generator[name, "default"] for name in names}
        cls.__new__.__defaults__ = tuple(cls._field_defaults.values())
    if hints or kind == "dataclass":
        cls.__annotations__ = hints
    if kind == "pydantic":
        cls.model_rebuild(force=True, raise_errors=False, _parent_namespace_depth=0)
    for subclass in registered:
        if isinstance(subclass, type):  # it may be absent here
            cls.register(subclass)


def _set(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if _is_users(type(cls).__setattr__):
            type.__setattr__(cls, name, value)
        else:
            setattr(cls, name, value)


def _generate_dataclass(
    cls: Any, given: dict[str, Any], values: Any, hints: dict[str, Any], fields: Any, **options: Any
) -> None:
    """Declare every field anew, inherited ones too, since a base may not have been filled yet."""
    cls.__annotations__ = {name: _FIELD_KINDS.get(kind, object) for name, kind, _ in fields}
    for name, kind, chosen in fields:
        chosen |= {key: values[name, key] for key in _FIELD_VALUES if (name, key) in values}
        if kind == "_FIELD_CLASSVAR":
            del chosen["kw_only"]
        setattr(cls, name, dataclasses.field(**chosen))
    module, cls.__module__ = cls.__module__, "builtins"  # it looks in `sys.modules`
    dataclasses.dataclass(cls, **options)
    cls.__module__ = module
    for name, field in cls.__dataclass_fields__.items():
        inherited = getattr(super(cls, cls), "__dataclass_fields__", {}).get(name, field)
        field.type = hints.get(name, inherited.type)
        if name in vars(cls) and name not in given and "__slots__" not in given:
            delattr(cls, name)
    _set(cls, given)
