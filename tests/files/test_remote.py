"""fsspec URLs, on a real S3 server on loopback."""

import io
import json
import uuid

import fsspec
import numpy as np
import pytest
import safetensors.numpy
import torch

import gpupickle
from gpupickle.cli import main
from tests import models
from tests.support.docs import examples
from tests.support.workers import script

MIB = 1 << 20


@pytest.fixture(scope="module")
def options():
    from moto.server import ThreadedMotoServer

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_PROXY", "127.0.0.1,localhost")
        (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
        options = {"key": "dummy", "secret": "dummy", "client_kwargs": {"region_name": "us-east-1"}}
        options["endpoint_url"] = "http://{}:{}".format(*server.get_host_and_port())
        fsspec.filesystem("s3", **options).call_s3("create_bucket", Bucket="models")
        yield options
        server.stop()


@pytest.fixture
def url():
    return f"s3://models/{uuid.uuid4().hex}/model.pkl"


@pytest.fixture
def fetched(options, monkeypatch):
    """The size of each range that is fetched."""
    system, sizes = fsspec.filesystem("s3", **options), []
    cat_file = system.cat_file

    def counting(*args, **kwargs):
        sizes.append(len(data := cat_file(*args, **kwargs)))
        return data

    monkeypatch.setattr(system, "cat_file", counting)
    return sizes


def test_every_call_takes_a_url(one_gpu, options, url):
    remote = {"storage_options": options}

    def save():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            gpupickle.dump(models.Tied().cuda(), url, **remote)

    one_gpu(save)
    assert models.outputs(gpupickle.load(url, **remote)) == models.outputs(models.Tied())
    assert gpupickle.inspect(url, **remote)["devices"] == {"cuda:0": 456}
    assert gpupickle.verify(url, **remote) == ["xxh3"]
    for extension in ".safetensors", ".npz", ".h5", ".2.pkl":
        gpupickle.convert(url, url + extension, **remote)
        assert (
            gpupickle.weights(url + extension, **remote).keys() == models.Tied().state_dict().keys()
        )
    with pytest.raises(gpupickle.GPUPickleError, match="exists"):
        gpupickle.convert(url, url + ".npz", **remote)
    assert main(["verify", url, "--storage-options", json.dumps(options)]) == 0


def test_loading_makes_few_large_requests_and_inspect_small_ones(options, url, fetched):
    obj = [np.full(10_000, number) for number in range(1000)]
    gpupickle.dump(obj, url, storage_options=options)
    assert len(gpupickle.inspect(url, storage_options=options)["arrays"]) == 1000
    assert 0 < sum(fetched) < MIB
    fetched.clear()
    assert np.array_equal(gpupickle.load(url, storage_options=options), obj)
    assert len(fetched) <= 8 and max(fetched) <= 32 * MIB


def test_a_zip_of_many_members_is_read_in_few_requests(options, url, fetched):
    with fsspec.open(url, "wb", **options) as file:
        torch.save([torch.full([50_000], number) for number in range(50)], file)
    assert gpupickle.load(url, storage_options=options)[-1][0] == 49
    assert len(fetched) <= 20


def test_other_tools_files_load_from_a_url(options, url):
    with fsspec.open(url, "wb", **options) as file:
        torch.save(models.Tied(), file)
    assert models.outputs(gpupickle.load(url, storage_options=options)) == models.outputs(
        models.Tied()
    )


@pytest.mark.parametrize("size", [MIB, 80 * MIB], ids=["one part", "many parts"])
@pytest.mark.parametrize("scheme", ["s3", "memory"])
def test_a_failed_upload_leaves_the_old_object(options, url, monkeypatch, size, scheme):
    url, options = url.replace("s3", scheme, 1), options if scheme == "s3" else {}
    gpupickle.dump("old", url, storage_options=options)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("gpupickle.format.framing.trailer", lambda *_: 1 / 0)
        gpupickle.dump(np.ones(size, np.uint8), url, storage_options=options)
    assert gpupickle.load(url, storage_options=options) == "old"
    system = fsspec.filesystem(scheme, **options)
    assert len(system.find(url.rpartition("/")[0])) == 1
    assert scheme != "s3" or not system.call_s3("list_multipart_uploads", Bucket="models").get(
        "Uploads"
    )


@pytest.mark.parametrize("length", [MIB, 1], ids=["as long", "shorter"])
@pytest.mark.parametrize("scheme", ["s3", "memory"])
def test_an_object_that_is_replaced_during_a_load_is_refused(
    options, url, monkeypatch, scheme, length
):
    def publish(step, length):
        arrays = {name: np.full(length, step, "u1") for name in "abcd"}
        system.pipe_file(url, safetensors.numpy.save(arrays))

    def cat_file(path, start, end):
        if start > MIB:
            publish(2, length)
        return fetch(path, start=start, end=end)

    url, options = url.replace("s3", scheme, 1), options if scheme == "s3" else {}
    system = fsspec.filesystem(scheme, **options)
    publish(1, MIB)
    fetch = system.cat_file
    monkeypatch.setattr(system, "cat_file", cat_file)
    with pytest.raises(gpupickle.LoadError, match=r"model\.pkl: it has changed"):
        gpupickle.load(url, storage_options=options)


def test_shards_on_s3_are_replaced_under_their_own_names(options, url):
    def convert(value, folder, size):
        source = io.BytesIO(gpupickle.dumps({name: np.full(1, value) for name in "ab"}))
        target = f"{root}/{folder}/model.safetensors"
        gpupickle.convert(source, target, max_shard_size=size, force=True, **remote)
        return {x[0] for x in gpupickle.weights(f"{root}/{folder}", **remote).values()}

    root, remote = url.rpartition("/")[0], {"storage_options": options}
    convert(9, "run1", 16)
    assert [convert(n, "run[1]", size) for n, size in enumerate([16, 8, 8])] == [{0}, {1}, {2}]
    assert [path.split("/", 2)[2] for path in fsspec.filesystem("s3", **options).find(root)] == [
        "run1/model.safetensors",
        "run[1]/model-00001-of-00002.safetensors",
        "run[1]/model-00002-of-00002.safetensors",
        "run[1]/model.safetensors.index.json",
    ]


def test_an_upload_in_the_background_ends_before_the_program(options, url):
    source = """
import json, sys, numpy, gpupickle
gpupickle.dump_async(numpy.ones(1 << 20), sys.argv[1], storage_options=json.loads(sys.argv[2]))
"""
    # To look a name up takes a thread pool, and those refuse work once the program is ending.
    named = {**options, "endpoint_url": options["endpoint_url"].replace("127.0.0.1", "localhost")}
    assert not script(source, url, json.dumps(named)).stderr
    assert gpupickle.load(url, storage_options=options).all()


def test_the_manuals_example(options):
    names = {"gpupickle": gpupickle, "model": models.Tied(), "options": options}
    exec(examples("checkpoints", "Object stores"), names)
    assert models.outputs(names["model"]) == models.outputs(models.Tied())
