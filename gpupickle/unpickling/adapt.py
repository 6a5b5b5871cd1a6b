"""The last step of a load: fit what it made to this machine, and warn of what cannot be fitted."""

import sys
from collections.abc import Iterable
from typing import Any

from gpupickle.arrays.library import kind_of
from gpupickle.errors import listing, warn
from gpupickle.imports import ours, package_of
from gpupickle.objects.attributes import ATOMS
from gpupickle.objects.settings import gpu_named_by, loaded_parts, path_of
from gpupickle.objects.stubs import RuleFinder, is_stub
from gpupickle.objects.walk import Step
from gpupickle.patching import REDIRECTION
from gpupickle.registry import BOOSTERS, DEVICE_LIBRARIES, present_devices
from gpupickle.unpickling.session import Session, as_failure_to_adapt

_MOST_SHOWN = 3


def adapt(root: Any, session: Session, outer: Session | None = None) -> Any:
    """Settle the last device fields, run the `after_load` rules, and unwrap and redirect the root.

    `outer` is the load that this one is nested in, which has the last word on the whole.
    """
    if session.names.will_fail:
        return root
    session.catch_up()
    root = session.settle_devices(root)
    if session.placer.casting:
        with as_failure_to_adapt():
            root = session.placer.casting.finish(root)
    parts, placement = list(loaded_parts(root)), session.placer.placement
    settings = run_after_load(parts, session)
    if session.options.unwrap:
        root = ours("objects.unwrap.unwrap")(root)
    with as_failure_to_adapt():
        root = session.need.finish(root, parts)
    if outer:
        outer.placer.placement.learn_from(placement)
    elif settings and not session.need.is_met and REDIRECTION.get() is None:
        _warn_of_absent_gpus(settings, placement.is_cpu_only)
    return root


def run_after_load(found: Iterable[Step], session: Session) -> list[Step]:
    """Run each object's `after_load` rules, and return the settings that name a GPU."""
    rule_of, settings = session.local(RuleFinder), []
    with as_failure_to_adapt():
        for step in found:
            if type(step.value) in ATOMS:
                if gpu_named_by(step) and not _is_in_booster(step):
                    settings.append(step)
            elif not (type(step.value) in session.placer.table_types or is_stub(step.value)):
                for fit in rule_of(step.value).after_load:
                    fit(step.value)
    return settings


def _is_in_booster(setting: Step) -> bool:
    """Whether a setting is one that has been placed already, by the GPUs that its library sees."""
    return any(package_of(type(step.value)) in BOOSTERS for step in setting.trail())


def _warn_of_absent_gpus(settings: list[Step], is_cpu_only: bool) -> None:
    """Issue one warning if a model's own code is likely to ask for a GPU that is not here.

    A load to the CPU counts none as here. To look would start CUDA, which forks cannot use.
    """
    libraries = [name for name in DEVICE_LIBRARIES if name in sys.modules]
    present = [] if is_cpu_only else present_devices(libraries)
    present += map(kind_of, list(present))
    absent = [f"{path_of(p)} = {p.value!a}" for p in settings if gpu_named_by(p) not in present]
    if absent:
        where = "in use" if is_cpu_only else "here"
        warn(
            f"the model keeps a setting that names a GPU which is not {where}: "
            f"{listing(absent, _MOST_SHOWN, str)}. If it then fails, load it with "
            "redirect=True, or call it inside gpupickle.redirect()"
        )
