"""The modules that earlier releases had, which their files may name.

A file names a function by the module that defined it. And cloudpickle stores an import of any
submodule whose name a stored function happens to use, as in ``self.state``.
"""

import sys

_MODULES = """
    allocation ambient bytecode code collector containers containers.archives containers.arrays
    containers.hdf5 containers.members containers.pickles containers.torch containers.zfile
    conversion defaults exports following format.arrays format.atomic format.compression
    format.layout format.source gathering inspection libraries machine memory missing naming
    native packing parameters parcels pickler placement policy presence progress records
    reduction remote safety safety.allowed safety.guard safety.trust session state walking
    wrappers redirecting.block redirecting.calls threads tools environment cli.arguments cli.report
    backends.dill backends.cupy.patches backends.cupy.sparse backends.theano.functions
    backends.torch.sharding
    backends.keras.references backends.keras.snapshot keras.bytecode keras.configs keras.idioms
    keras.names keras.operations keras.training keras.transfer keras.unattached
    loading.contents tools.sources
"""


def keep_importable() -> None:
    """Make each old module an alias of the package, which has every public name.

    Unlike a table in our unpickler, this also serves plain pickle and cloudpickle.
    """
    for name in _MODULES.split():
        sys.modules[f"gpupickle.{name}"] = sys.modules["gpupickle"]
