import os
import sysconfig

# Chainer imports cuBLAS, which CuPy 13 does not look for in its wheel.
_WHEEL = os.path.join(sysconfig.get_path("purelib"), "nvidia", "cu13", "lib")
os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(
    filter(None, [_WHEEL, os.environ.get("LD_LIBRARY_PATH")])
)
