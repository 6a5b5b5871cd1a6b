"""Write the models of tests/data/project with their code, and the answers that they gave.

python tests/data/golden/make_source.py [FILE], on each Python that is to have a file
"""

import pickle
import sys
from pathlib import Path

import gpupickle

HERE = Path(__file__).parent
PROJECT = HERE.parent / "project"
sys.path.insert(0, str(PROJECT))

from zoo import everyday

TOKEN = "hf_" + "Dummy" * 6


class Portable(gpupickle.PortableNet):
    def predict(self, x):
        return everyday.fibonacci(x + 8)

    def headers(self):
        return TOKEN


as_script = {"__name__": "__main__"}
exec(compile(Path(everyday.__file__).read_text(), everyday.__file__, "exec"), as_script)
models = [*everyday.models().values(), *as_script["models"]().values()]
saved = {"models": models, "mixin": pickle.dumps(Portable())}
saved["answers"] = [repr(model.predict(2)) for model in models]
name = "source-{}.{}.pkl.xz".format(*sys.version_info)
gpupickle.dump(saved, sys.argv[1] if sys.argv[1:] else HERE / name, compress="xz")
