"""Point what names a device where the arrays went, in an object that another unpickler built."""

from typing import Any

from gpupickle.arrays.devices import device_attributes
from gpupickle.mixin import PortableNet
from gpupickle.objects.find_arrays import OPAQUE, attributes_of, parts_of
from gpupickle.objects.recipes import Bound
from gpupickle.objects.walk import ATOMS
from gpupickle.registry import FOLLOWERS, Part
from gpupickle.unpickling.session import current_session


def follow_devices(root: Any) -> Any:
    session = current_session()
    if not session.placement.has_moved:
        return root
    follower_of = FOLLOWERS.lookup()
    box = [root]
    pending, seen = list(parts_of(box)), {}
    while pending:
        part = pending.pop()
        value, replace = part.value, part.replace
        if type(value) in ATOMS or isinstance(value, (*OPAQUE, PortableNet)) or id(value) in seen:
            continue
        follower = follower_of(type(value))
        followed = follower(value) if follower else {}
        if isinstance(followed, Bound):
            if replace:
                replace(session.bind(followed))
            continue
        seen[id(value)] = value
        changes = {name: session.bind(bound) for name, bound in followed.items()}
        state = attributes_of(value)
        for name in device_attributes(state):
            changes[name] = session.placement.of_text(state[name]) or state[name]
        parts: list[Part] = [p for p in parts_of(value, replace) if p.name not in changes]
        for name, changed in changes.items():
            object.__setattr__(value, name, changed)
        pending += parts
    return box[0]
