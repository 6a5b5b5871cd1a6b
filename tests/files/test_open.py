"""What a name means."""

import os

import pytest

import gpupickle


@pytest.mark.parametrize("name", ["run::1.pkl", "Net::v2::best", "b*.pkl", "model[1].pkl"])
def test_an_odd_local_name_is_a_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    gpupickle.dump(1, name)
    assert os.listdir() == [name]
    assert gpupickle.load(name) == 1


@pytest.mark.parametrize("name", ["checkpoints/", "checkpoints/.", "file://checkpoints/", "."])
def test_the_name_of_a_folder_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(IsADirectoryError):
        gpupickle.dump(1, name)
    assert os.listdir() == []
