"""pandas's copy-on-write frames come back independent. tox also runs this with pandas 2."""

import contextlib
import pickle

import pandas as pd
import pytest

import gpupickle
from gpupickle.unpickling.upgrades import release
from tests.data.versions.make_pandas import described
from tests.support import releases

COLUMNS = {
    "floats": [1.0, 2, 3],
    "nullable": pd.array([1, 2, 3], "Int64"),
    "categories": pd.Categorical([1, 2, 3]),
    "dates": pd.date_range("2020", periods=3, tz="UTC"),
    "objects": pd.array(["a", None, 3], object),
}
DERIVED = {
    "renamed": lambda frame: frame.rename(columns=str.upper),
    "reset": lambda frame: frame.reset_index(drop=True),
    "column": lambda frame: frame["a"],
    "rows": lambda frame: frame[:2],
    "index": lambda frame: frame.set_index("a"),
    "array": lambda frame: frame["a"].to_numpy(),
}


@pytest.fixture(autouse=True)
def copy_on_write():
    is_optional = pd.__version__ < "3"
    with pd.option_context("mode.copy_on_write", True) if is_optional else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("loads", [gpupickle.loads, pickle.loads])
@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_writing_to_a_frame_leaves_what_was_derived_from_it_alone(derive, column, loads):
    live = pd.DataFrame({"a": column, "b": column})
    frame, derived = loads(gpupickle.dumps([live, derive(live)]))
    frame.iloc[0, 0] = frame.iloc[2, 0]
    assert frame["a"].tolist() == [column[2], *column[1:]]
    assert repr(derived) == repr(derive(live))


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_writing_to_a_series_leaves_its_shallow_copy_alone(column):
    series = pd.Series(column)
    first, second = pickle.loads(gpupickle.dumps([series, series.rename("other")]))
    first.iloc[0] = first.iloc[2]
    assert second.equals(series)


@pytest.mark.parametrize("lost", [pd.RangeIndex, pd.offsets.Day])
@pytest.mark.parametrize("kind", [pd.DataFrame, pd.Series])
def test_an_object_whose_inner_part_is_a_stub_is_a_stub_too(kind, lost):
    index = pd.date_range("2020", periods=2) if lost is pd.offsets.Day else None
    data, name = pickle.dumps(kind([1.5, 5.0], index)), f"{lost.__module__}.{lost.__name__}"
    with pytest.warns(gpupickle.GPUPickleWarning, match="a stub takes the place"):
        stub = gpupickle.loads(data, rename={name: "pandas.Gone"}, missing="stub")
    assert repr(stub).startswith("<missing pandas.")
    again = gpupickle.loads(gpupickle.dumps(stub), rename={"pandas.Gone": name})
    assert again.equals(kind([1.5, 5.0], index))


@pytest.mark.parametrize("name", releases.names("pandas-*"))
@pytest.mark.parametrize("options", [{}, {"safe": True, "trusted": ["pandas"]}], ids=["", "safe"])
def test_the_objects_of_an_older_release_hold_what_they_did(name, options):
    if release(name.removeprefix("pandas-")) > release(pd.__version__):
        pytest.skip("a newer pandas wrote it")
    for case, data, answer in releases.cases(name):
        assert repr(described(gpupickle.loads(data, **options))) == answer, case


def test_an_old_frame_works_and_is_saved_again():
    frame = gpupickle.loads(releases.data("first/pandas-1.5.3-frame.pkl"))
    frame = gpupickle.loads(gpupickle.dumps(frame))
    assert pd.concat([frame, frame]).groupby("shop")["sold"].sum().to_dict() == {3: 3.0, 7: 10.0}


@pytest.mark.parametrize("name", ["pandas-1.0.5.pkl", "pandas-1.3.5.pkl"])
def test_old_objects_are_inspected_too(tmp_path, name):
    for case, data, _ in releases.cases(name):
        if "Timestamp" in case or "eastern" in case or '"p"' in case:
            (tmp_path / "old.pkl").write_bytes(data)
            assert isinstance(gpupickle.weights(tmp_path / "old.pkl"), dict)
