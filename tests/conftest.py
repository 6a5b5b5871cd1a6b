"""The suite's options, the rule for which tests are slow, and the processes that tests share."""

import os
from collections import Counter

import pytest

from tests.support import absent, systems
from tests.support.mentions import mentions
from tests.support.results import Results
from tests.support.workers import MUST_RUN, ROOT, Worker

os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["OMP_NUM_THREADS"] = "1"  # so that every process rounds alike
os.environ.pop("GPUPICKLE_DEVICE", None)

# A test is slow if it is marked so, or mentions one of these words.
SLOW = {
    "need a GPU or the simulator": "one_gpu two_gpus gpus",
    "need more than the test extra": (
        "importorskip cupy cupyx dask distributed ray aiohttp moto s3fs pyarrow "
        "accelerate lightning torchvision transformers"
    ),
    "read other people's files": "CORPUS REAL_CORPUS",
    "start processes": "launcher Worker subprocess multiprocessing n_jobs check",
    "take long": "is_interrupted",
}
QUICK_WORKERS = "no_gpu", "no_frameworks", "no_gpupickle"  # each starts once, for all tests
LEFT_OUT = pytest.StashKey[Counter]()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")
    parser.addoption(
        "--skip-absent", action="store_true", help="even in CI, let packages be absent"
    )
    parser.addoption("--like", choices=systems.LACKING, help="run without the calls that it lacks")
    parser.addoption("--results", help="a file to which results are added; its tests are not rerun")


@pytest.hookimpl(wrapper=True)  # so that it comes before xdist's
def pytest_cmdline_main(config):
    """Run the quick suite on two cores. A file stays in one process, with what its tests share."""
    is_unset = getattr(config.option, "numprocesses", 0) is None and not config.option.usepdb
    if is_unset and not (_wants_slow_tests(config) or hasattr(config, "workerinput")):
        config.option.numprocesses, config.option.dist = 2, "loadfile"
    return (yield)


def pytest_configure(config):
    config.stash[LEFT_OUT] = Counter()
    if config.option.skip_absent or not MUST_RUN:
        config.pluginmanager.register(absent)
    if config.option.like:
        systems.imitate(config.option.like)
    if config.option.results:
        config.pluginmanager.register(Results(config.option.results))


@pytest.hookimpl(tryfirst=True)  # so that ``-m slow`` sees the marks
def pytest_collection_modifyitems(config, items):
    """Mark the slow tests, and leave them out unless they were asked for."""
    slow = {item: reason for item in items if (reason := _why_slow(item))}
    for item in slow:
        item.add_marker("slow")
    if not _wants_slow_tests(config):
        config.stash[LEFT_OUT].update(slow.values())
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]


def _why_slow(item):
    words = mentions(item, apart_from=QUICK_WORKERS)
    for reason, signs in SLOW.items():
        if words.intersection(signs.split()):
            return reason
    return "take long" if item.get_closest_marker("slow") else None


def _wants_slow_tests(config):
    """Whether the command line asks for all tests, or names some: by path, ``-k`` or ``-m``."""
    paths = {(config.invocation_params.dir / path).resolve() for path in config.option.file_or_dir}
    named = paths - {ROOT, ROOT / "tests"} or config.option.keyword or config.option.markexpr
    return config.option.all or bool(named)


def pytest_collection_finish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["left out"] = dict(session.config.stash[LEFT_OUT])


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Under xdist only the workers collect, and each leaves out the same tests."""
    node.config.stash[LEFT_OUT] |= Counter(getattr(node, "workeroutput", {}).get("left out"))


def pytest_terminal_summary(terminalreporter, config):
    if left_out := config.stash[LEFT_OUT]:
        terminalreporter.section("left out")
        for reason, count in left_out.most_common():
            terminalreporter.line(f"{count:5} tests that {reason}")
        terminalreporter.line("To run these, name them or give --all. tox installs what they need.")
        terminalreporter.line("Only tox tests other Pythons, Keras, Theano, Chainer and trainers.")


def _worker(name, doc, gpus=0, **options):
    def fixture():
        with Worker(gpus, **options) as worker:
            yield worker

    fixture.__doc__ = doc
    return pytest.fixture(fixture, scope="session", name=name)


_two = _worker("two_gpus", "A process with cuda:0 and cuda:1.", 2)
_one = _worker("one_gpu", "A process with cuda:0.", 1)
_none = _worker(
    "no_gpu",
    "A process that has no GPU, and none of the packages for one.",
    without=["cupy", "cupyx", "flash_attn", "xformers", "apex"],
)
_bare = _worker(
    "no_frameworks",
    "A process with gpupickle, but no GPU and no framework.",
    without=["torch", "cupy", "cupyx", "jax", "jaxlib", "skorch", "sklearn", "joblib", "dill"],
)
_plain = _worker(
    "no_gpupickle",
    "A process with no GPU, in which gpupickle cannot be imported.",
    without=["gpupickle", "cupy", "cupyx"],
)
