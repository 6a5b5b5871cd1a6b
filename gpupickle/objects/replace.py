"""Put other values in the place of some that an object holds, at any depth."""

from collections.abc import Callable, Container
from typing import Any

from gpupickle.objects.find_arrays import parts_of


def replace_within(
    root: Any,
    holding: Container[int],
    substitute: Callable[[Any], Any],
    prepare: Callable[[Any], Any] = lambda holder: holder,
) -> Any:
    """Return `root` with `substitute(value)` in place of each value whose id is in `holding`.

    `holding` also has the ids of whatever holds those, as `holders` finds them. A tuple is made
    anew. Any other holder is changed, after it has been passed through `prepare`.
    """
    done: dict[int, Any] = {}
    unfilled: list[Any] = []

    def replaced(value: Any) -> Any:
        value = substitute(value)
        if id(value) in holding and id(value) not in done:
            if isinstance(value, tuple):
                done[id(value)] = tuple.__new__(type(value), map(replaced, value))
            else:
                done[id(value)] = prepare(value)
                unfilled.append(done[id(value)])
        return done.get(id(value), value)

    try:
        result = replaced(root)
        while unfilled:
            for part in list(parts_of(holder := unfilled.pop())):
                if id(part.value) in holding and part.replace:
                    part.replace(replaced(part.value))
            if isinstance(holder, dict) and any(id(key) in holding for key in holder):
                entries = {replaced(key): value for key, value in holder.items()}
                holder.clear()  # an optimizer's state has its parameters as keys
                holder.update(entries)
        return result
    finally:
        replaced = id  # type: ignore[assignment]  # or its cycle would keep the objects alive
