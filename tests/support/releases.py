"""The files that real old releases of libraries wrote, which tests/data/versions holds."""

import fnmatch
import functools
import tarfile
from pathlib import Path

import gpupickle

ARCHIVE = Path(__file__).parents[1] / "data" / "versions" / "files.tar.xz"


@functools.cache
def _files():
    with tarfile.open(ARCHIVE) as archive:
        return {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}


def names(pattern):
    found = sorted(fnmatch.filter(_files(), pattern))
    assert found
    return found


def data(name):
    return _files()[name]


def cases(name):
    """The (case, pickle, answer) of each object in a file of several."""
    return [(case, *pair) for case, pair in gpupickle.loads(data(name)).items()]


def load_safely(data, *trusted, **options):
    """Load in safe mode, as a user does who trusts the names that the error lists."""
    try:
        return gpupickle.loads(data, safe=True, trusted=trusted, **options)
    except gpupickle.UnsafeError as error:
        if not set(error.names) - set(trusted):
            raise
        return load_safely(data, *trusted, *error.names, **options)
