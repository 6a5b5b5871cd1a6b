"""The kinds of row that scikit-learn's table is made of.

An edit changes an estimator's attributes in place. It is given a copy of them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from gpupickle.backends.old_defaults import stored_defaults
from gpupickle.imports import import_ours, imported
from gpupickle.registry import Change, State, Upgrade
from gpupickle.unpickling.session import current_session
from gpupickle.unpickling.upgrades import CannotUpgrade, Upgrader

Edit = Callable[[Any, State], None]


def row(release: str, classes: str, edit: Edit | None, undo: Edit | None = None) -> Upgrade:
    return Upgrade(classes, release, edit and _on_a_copy(edit), undo and _on_a_copy(undo))


def _on_a_copy(edit: Edit) -> Change:
    def change(obj: Any, state: Any) -> Any:
        if type(state) is dict:  # as it is, unless a subclass has its own `__getstate__`
            edit(obj, state := dict(state))
        return state

    return change


# What edits ask, and do


def written_by() -> str:
    """The writer's version. It is empty for a user's subclass that is alone in its file."""
    return current_session().local(Upgrader).writer.get("sklearn", "")


def installed() -> str:
    return str(imported("sklearn", "__version__"))


def as_fitted(obj: Any, state: State) -> Any:
    """Another object of the same class with these attributes, whose methods can be asked."""
    twin = object.__new__(type(obj))
    current_session().check_change(twin, state)
    vars(twin).update(state)
    return twin


def keep_old_way(obj: Any, what: str) -> None:
    """Make an estimator one of `retired`'s subclasses."""
    if not is_stock(obj):
        raise CannotUpgrade(f"scikit-learn has dropped {what}")
    obj.__class__ = getattr(import_ours("backends.sklearn.retired"), type(obj).__name__)


def is_fitted(state: State) -> bool:
    return any(name.endswith("_") and not name.startswith("_") for name in state)


def defaults_of(obj: Any) -> dict[str, Any]:
    """The parameters that scikit-learn's constructors give `obj` here, with their defaults."""
    return stored_defaults(type(obj), "sklearn")


def is_word(value: Any, *words: str | None) -> bool:
    """Whether a parameter, which may as well be an array, is one of these."""
    return (value is None or isinstance(value, str)) and value in words


def retire(obj: Any, state: State, name: str) -> None:
    """Drop a parameter that is gone or deprecated, unless a subclass still takes it."""
    parameters = type(obj)._get_param_names()
    if name not in parameters:
        state.pop(name, None)
    elif is_word(defaults_of(obj).get(name), "deprecated") and is_stock(obj):
        state[name] = "deprecated"


def is_stock(obj: Any) -> bool:
    return type(obj).__module__.startswith(("sklearn.", "gpupickle."))


# Edits


def settle(obj: Any, state: State) -> None:
    """Give an estimator the parameters that it lacks, and today's defaults for unchosen ones."""
    for name, default in defaults_of(obj).items():
        is_unchosen = name != "handle_unknown" and is_word(state.get(name), "deprecated", "warn")
        if name not in state or is_unchosen:
            state[name] = default
    if "_sklearn_version" in state and not current_session().is_bare:
        # Or it would warn, which the load does once if the change is unproven.
        state["_sklearn_version"] = installed()


def adds(name: str, value: Any = None, *, needs: str = "") -> Edit:
    """Give a fitted estimator an attribute that it lacks. `value` may be a function of the rest.

    With `needs`, that attribute tells whether the estimator is fitted.
    """

    def edit(_: Any, state: State) -> None:
        if name not in state and (needs in state if needs else is_fitted(state)):
            state[name] = value(state) if callable(value) else value

    return edit


def copies(old: str, new: str) -> Edit:
    """Give an attribute's value to the one that is read in its place."""
    return adds(new, lambda state: state[old], needs=old)


def moves(old: str, new: str) -> tuple[Edit, Edit]:
    """The edits, forth and back, for an attribute that has another name."""
    return copies(old, new), copies(new, old)


def counts(array: str, axis: int) -> Edit:
    """Note the number of output features, for their names, which is the length of this axis."""
    return adds("_n_features_out", lambda state: state[array].shape[axis], needs=array)


def renames(old: str, new: str) -> Edit:
    """Pass a parameter's value to its successor. Some releases have both."""

    def edit(obj: Any, state: State) -> None:
        if old in state and not is_word(state[old], "deprecated"):
            is_chosen = state[old] is not None and is_stock(obj)  # a subclass may have its own
            if is_chosen or state.get(new) is None:
                state[new] = state[old]
            retire(obj, state, old)

    return edit


def respells(name: str, words: dict[Any, Any]) -> Edit:
    """Replace a parameter's values with those that now mean the same."""

    def edit(_: Any, state: State) -> None:
        for old, new in words.items():
            if name in state and type(state[name]) is type(old) and state[name] == old:
                state[name] = new
                return

    return edit


def passes(old: str, new: str) -> Edit:
    """Rename a keyword of `check_array`, which histogram boosting keeps in a transformer."""

    def edit(_: Any, state: State) -> None:
        func: Any = state.get("func")
        is_check = type(func) is partial and func.func is imported("sklearn.utils", "check_array")
        if is_check and old in func.keywords:
            func.keywords[new] = func.keywords.pop(old)

    return edit


def refuses(why: str, when: Callable[[State], Any] = is_fitted) -> Edit:
    """Refuse such a state, unless for all that is known this very release wrote it."""

    def edit(_: Any, state: State) -> None:
        if written_by() and when(state):
            raise CannotUpgrade(why)

    return edit


def lacks(name: str, *harmless: Any) -> Edit:
    """Refuse a newer option that an older release would ignore, unless its value does nothing."""

    def is_used(state: State) -> bool:
        return name in state and state[name] not in harmless

    return refuses(f"this release lacks its setting of {name}", is_used)
