"""An example, as a file stores it: a line of JSON, and then its arguments as a file of ours."""

import base64
import json
from typing import Any, NamedTuple

import numpy as np

from gpupickle.errors import as_damage
from gpupickle.format.strides import Array
from gpupickle.replay.outputs import Outputs
from gpupickle.versions import Distribution


class StoredExample(NamedTuple):
    method: str | None  # None leaves it to the object
    arguments: bytes  # the pair of positional and keyword arguments
    outputs: Outputs | None  # None if the call has never been made
    distributions: list[Distribution]  # all that the writer had imported by the end of the call

    def encode(self) -> bytes:
        fields = {"method": self.method, "outputs": self.outputs, "imported": self.distributions}
        return json.dumps(fields, separators=(",", ":")).encode() + b"\n" + self.arguments

    @classmethod
    def decode(cls, data: bytes) -> "StoredExample":
        line, _, arguments = data.partition(b"\n")
        with as_damage("the example is not valid"):
            fields = json.loads(line)
            imported = [Distribution(*map(str, row)) for row in fields["imported"]]
            return cls(str(fields["method"]), arguments, dict(fields["outputs"]), imported)


def array_of(output: dict[str, Any]) -> Array:
    """The values of a recorded output that is an array."""
    data = base64.b64decode(output["data"])
    return np.frombuffer(data, output["format"]).reshape(output["shape"])
