"""Whatever happens to a conversion into shards, its folder holds the old model or the new one."""

import contextlib
import errno
import functools
import http.server
import io
import itertools
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
import safetensors.numpy

import gpupickle
from gpupickle.files import temporary
from gpupickle.files.location import Local
from gpupickle.files.remote import Remote
from tests.support.workers import script

NAMES = "abcdef"
CHANGES = "create", "rename", "duplicate", "remove"
# How many files hold the old model, and how many the new.
COUNTS = pytest.mark.parametrize(("old", "new"), [(2, 2), (3, 2), (1, 2), (2, 1)])


@functools.cache
def pickled(value):
    return gpupickle.dumps({name: np.full(1, value, "f8") for name in NAMES})


def save(folder, value, count, name="model.safetensors", force=True):
    size = 8 * len(NAMES) // count
    source = io.BytesIO(pickled(value))
    gpupickle.convert(source, f"{folder}/{name}", max_shard_size=size, force=force)


def only_value(arrays):
    assert "".join(sorted(arrays)) == NAMES
    [value] = {float(array[0]) for array in arrays.values()}
    return value


def value_in(folder):
    """The model that a folder holds, for us and for a reader that does as transformers does."""
    system, path = fsspec.core.url_to_fs(str(folder))
    files, arrays = {"model.safetensors"}, {}
    if not system.exists(f"{path}/model.safetensors"):
        index = json.loads(system.cat_file(f"{path}/model.safetensors.index.json"))
        files = set(index["weight_map"].values())
    for file in files:
        assert file.endswith(".safetensors")
        arrays |= safetensors.numpy.load(system.cat_file(f"{path}/{file}"))
    assert only_value(arrays) == only_value(gpupickle.load(folder))
    return only_value(arrays)


def files_in(folder):
    system, path = fsspec.core.url_to_fs(str(folder))
    return sorted(map(os.path.basename, system.ls(path, detail=False)))


def usual(count):
    shards = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    return [*shards, "model.safetensors.index.json"] if count > 1 else ["model.safetensors"]


@pytest.fixture(params=["", "memory://"], ids=["path", "URL"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # only for speed
    yield f"{request.param}{tmp_path}"
    if request.param:
        fsspec.filesystem("memory").rm(str(tmp_path), recursive=True)


def happens(event, moment, action, methods=CHANGES):
    """Run `action`, with `event` just before or after one call on a file, if it gets so far."""
    moments = itertools.count()

    def watched(method):
        def call(*args, **options):
            if next(moments) == moment:
                event()
            result = method(*args, **options)
            if next(moments) == moment:
                with contextlib.ExitStack() as stack:
                    stack.callback(getattr(result, "close", bool))
                    event()
                    stack.pop_all()
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for kind, name in itertools.product((Local, Remote), methods):
            patch.setattr(kind, name, watched(getattr(kind, name)))
        action()
    return next(moments) > moment


@COUNTS
@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "Full")], ids=["Ctrl-C", "full disk"]
)
def test_a_conversion_that_stops_at_any_step_leaves_one_model(folder, old, new, error):
    def fail():
        found.add(value_in(folder))  # which is what a kill would leave
        raise error

    def convert():
        with contextlib.suppress(type(error)):
            save(folder, 2, new)

    found = set()
    for moment in itertools.count():
        save(folder, 1, old)
        if isinstance(error, KeyboardInterrupt):
            assert files_in(folder) == usual(old)
        if not happens(fail, moment, convert):
            break
        found.add(value_in(folder))
        folder += "/again" * isinstance(error, OSError)  # a file that was finished may be kept
    assert found == {1, 2}
    assert (value_in(folder), files_in(folder)) == (2, usual(new))


@COUNTS
@pytest.mark.parametrize("other", [1, 2])
def test_a_second_writer_at_any_step_leaves_one_model(folder, old, new, other):
    def intrude():
        try:
            save(folder, 3, other)
        except OSError as error:
            assert new == 1 and "another program is replacing" in str(error)
        else:
            assert value_in(folder) == 3

    methods = (*CHANGES, "names", "read")
    for moment in itertools.count(step=2):
        save(folder, 1, old)
        assert files_in(folder) == usual(old)
        if not happens(intrude, moment, lambda: save(folder, 2, new), methods):
            break
        assert value_in(folder) in (2, 3)


def test_writers_and_readers_on_threads_see_only_whole_models(tmp_path):
    def work(value):
        save(tmp_path, value, 2 + value % 2)
        try:
            only_value(gpupickle.load(tmp_path))
        except gpupickle.LoadError as error:
            assert "has changed" in str(error)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(18)))
    assert value_in(tmp_path) in range(18)


@pytest.mark.parametrize("call", [gpupickle.load, gpupickle.weights])
def test_a_folder_that_is_replaced_at_any_step_of_a_read_gives_no_mixture(folder, call):
    def read():
        try:
            found.add(only_value(call(folder)))
        except gpupickle.LoadError as error:
            assert "has changed" in str(error)
            found.add("refused")

    found = set()
    for moment in itertools.count(step=2):
        save(folder, 1, 2)
        if not happens(lambda: save(folder, 2, 2), moment, read, ["kind", "version", "open"]):
            break
    assert found == {1, 2, "refused"}


KILLED = """
import os, sys
from tests.files.test_shards import save
setattr(os, sys.argv[2], lambda *paths, call=getattr(os, sys.argv[2]): (call(*paths), os._exit(1)))
save(sys.argv[1], 2, 2)
"""


@pytest.mark.parametrize(
    ("call", "left", "then"), [("replace", None, 2), ("replace", 1, 1), ("link", 2, 3)]
)
def test_what_a_killed_conversion_leaves_goes_with_the_next(tmp_path, call, left, then):
    if left:
        save(tmp_path, 1, 2)
    script(KILLED, tmp_path, call, check=False)
    assert any(name.endswith(".tmp") for name in files_in(tmp_path))
    assert not left or value_in(tmp_path) == left
    save(tmp_path, 3, then, force=bool(left))
    assert (value_in(tmp_path), files_in(tmp_path)) == (3, usual(then))


def test_a_writer_on_another_machine_keeps_its_shards_for_a_day(tmp_path, monkeypatch):
    def stall():
        monkeypatch.setattr(Local, "remove", lambda file: None)
        raise KeyboardInterrupt

    save(tmp_path, 1, 2)
    monkeypatch.setattr(temporary, "machine_tag", lambda: "00000000")
    with pytest.raises(KeyboardInterrupt):
        happens(stall, 1, lambda: save(tmp_path, 2, 2), ["rename"])
    monkeypatch.undo()
    theirs = set(files_in(tmp_path))
    for value in 3, 4:
        save(tmp_path, value, 2)
        assert value_in(tmp_path) == value
        assert len(set(files_in(tmp_path)) - theirs) == 2 and theirs < set(files_in(tmp_path))
    for file in tmp_path.iterdir():
        os.utime(file, (0, 0))
    save(tmp_path, 5, 2)
    assert (value_in(tmp_path), files_in(tmp_path)) == (5, usual(2))


@COUNTS
@pytest.mark.parametrize("scheme", ["", "file://"], ids=["path", "URL"])
def test_a_private_model_stays_private_at_every_step(tmp_path, scheme, old, new):
    def look():
        assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}

    for moment in itertools.count(1, 2):
        save(tmp_path, 1, old)
        for file in tmp_path.iterdir():
            file.chmod(0o600)
        if not happens(look, moment, lambda: save(f"{scheme}{tmp_path}", 2, new), ["create"]):
            break
    look()


def test_shards_of_other_names_pass_on_their_mode(tmp_path):
    (shard := tmp_path / "part").touch()
    shard.chmod(0o640)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "part"}}')
    save(tmp_path, 1, 2)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o640}


def test_a_folder_of_links_is_replaced_without_harm_to_what_they_name(tmp_path):
    save(blobs := tmp_path / "blobs", 1, 2)
    (links := tmp_path / "links").mkdir()
    for blob in blobs.iterdir():
        (links / blob.name).symlink_to(blob)
    save(links, 2, 3)
    assert (value_in(blobs), value_in(links)) == (1, 2)


def test_without_force_a_single_file_leaves_old_shards_and_warns(folder):
    save(folder, 1, 2)
    with pytest.warns(gpupickle.GPUPickleWarning, match="from an earlier save"):
        save(folder, 2, 1, force=False)
    assert files_in(folder) == sorted(usual(1) + usual(2))


def test_other_models_in_the_folder_stay(folder):
    for name in "model.fp16.safetensors", "model.bin", "my-model.safetensors":
        save(folder, 0, 2, name)
    others = files_in(folder)
    for count in 2, 3, 1:
        save(folder, 1, count)
        assert files_in(folder) == sorted(others + usual(count))


@pytest.mark.parametrize("stem", ["a:b", "a::b", "50%25", "#1", "m[1]", "m*", "m?", "~", "a b"])
def test_shards_take_any_name_that_one_file_does(folder, stem):
    save(f"{folder}/m1", 0, 2, "m1.safetensors")
    for value, count in enumerate([1, 2, 2, 3], 1):
        save(f"{folder}/{stem}", value, count, f"{stem}.safetensors")
    for path in f"{folder}/{stem}", f"{folder}/{stem}/{stem}.safetensors.index.json":
        assert only_value(gpupickle.weights(path)) == 4
    assert only_value(gpupickle.weights(f"{folder}/m1")) == 0


def test_odd_names_of_shards_are_read_from_a_web_server(tmp_path, monkeypatch):
    pytest.importorskip("aiohttp")
    save(tmp_path, 1, 2, "50%25 #1?.safetensors")
    next(tmp_path.glob("*.json")).rename(tmp_path / "model.safetensors.index.json")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            assert only_value(gpupickle.load(f"http://127.0.0.1:{server.server_port}/")) == 1
        finally:
            server.shutdown()


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("home", ["~", "file://~", "file://{}", "simplecache::file://{}"])
def test_each_spelling_of_a_path_is_the_same_place(tmp_path, monkeypatch, home, count):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    spelt, plain = f"{home.format(tmp_path)}/out", tmp_path / "out"
    for value in 1, 2:
        save(spelt, value, count)
        assert only_value(gpupickle.weights(spelt)) == value_in(plain) == value
    assert (files_in(tmp_path), files_in(plain)) == (["out"], usual(count))
    for source, target in (spelt, plain), (plain, spelt):
        with pytest.raises(ValueError, match="source itself"):
            gpupickle.convert(source, f"{target}/model.safetensors", max_shard_size=8, force=True)


def test_a_cache_does_not_give_the_shards_that_were_replaced(tmp_path):
    url = f"simplecache::memory://{tmp_path}"
    for value in 1, 2, 3:
        save(url, value, 2)
        assert only_value(gpupickle.weights(url)) == value
