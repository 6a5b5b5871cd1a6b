"""cuDF's objects load as pandas'. The layouts are built here as cuDF's sources describe them."""

import decimal
import io
import pickle

import numpy as np
import pandas as pd
import pytest

import gpupickle
from tests.support.rapids import Reduced, estimator, instance, named, saved, serialized
from tests.support.workers import CORPUS, needs_corpus

RELEASES = 0.16, 21.10, 22.06, 24.02, 24.12, 25.12, 26.04
SAFE = {"safe": True, "trusted": ["pandas"]}
TYPE_IDS = {"<i4": 3, "|u1": 5}


class Writer:
    """Gives the header and the frames that one release has for an object of pandas."""

    def __init__(self, release):
        self.release = release

    def nested(self, value):
        return saved(value) if self.release < 24.12 else value

    def kind(self, name):
        if self.release < 24.12:
            return {"type-serialized": saved(named(f"cudf.core.{name}"))}
        return {"type-serialized-name": name.rpartition(".")[2]}

    def dtype(self, dtype):
        if self.release < 22.06 or (self.release >= 24.12 and isinstance(dtype, np.dtype)):
            return dtype.str
        return pickle.dumps(dtype)

    def layout(self, name, size, data=None, mask=(), children=(), type_id=0):
        """A column without its dtype. `children` are headers with their frames."""
        header = {**self.kind(f"column.{name}"), "size": size}
        data = [] if data is None else [np.frombuffer(data.tobytes(), "u1")]
        header |= {"data": {}} if data else {}
        header |= {"subheaders": [child for child, _ in children]} if children else {}
        inner = [frame for _, frames in children for frame in frames]
        if self.release < 22.06 and children:
            return {**header, "null_count": len(mask)}, [*inner, *mask]
        if self.release < 22.06:
            del header["size"]
        if self.release > 26:
            number = Reduced(named("pylibcudf.libcudf.types.type_id"), (type_id,))
            kind = saved(Reduced(named("pylibcudf.types.DataType"), (number, 0)))
            header |= {"plc_type": kind, "offset": 0, "null_count": len(mask)}
        return {**header, **({"mask": {}} if mask else {})}, [*data, *mask, *inner]

    def typed(self, column, dtype, frames=()):
        header = {"plc_column": column[0]} if self.release > 26 else column[0]
        return {**header, **({} if dtype is None else {"dtype": dtype})}, [*frames, *column[1]]

    def child(self, values):
        type_id = TYPE_IDS.get(values.dtype.str, 0)
        column = self.layout("NumericalColumn", len(values), values, type_id=type_id)
        return column if self.release > 26 else self.typed(column, self.dtype(values.dtype))

    def column(self, values):
        values = pd.Series(values)
        nulls = values.isna().to_numpy()
        bits = np.packbits(np.pad(~nulls, (0, 512 - len(nulls))), bitorder="little")
        size, mask = len(values), [bits] * int(nulls.any())
        if isinstance(values.dtype, pd.CategoricalDtype):
            return self.categorical(values, mask)
        if values.dtype.kind == "O":
            texts = [text.encode() for text in values.fillna("")]
            offsets = self.child(np.cumsum([0, *map(len, texts)], dtype="i4"))
            data = np.frombuffer(b"".join(texts), "i1")
            parts = (
                (data, mask, [offsets])
                if self.release > 24
                else (None, mask, [offsets, self.child(data)])
            )
            dtype = self.dtype(np.dtype("O")) if self.release >= 22.06 else None
            return self.typed(self.layout("StringColumn", size, *parts), dtype)
        if hasattr(values.dtype, "tz"):
            dtype, data = values.dtype, values.dt.tz_convert(None).to_numpy()
        else:
            dtype = getattr(values.dtype, "numpy_dtype", values.dtype)
            data = np.ones(size, dtype)  # so that a null hides something
            data[~nulls] = values.dropna().to_numpy(dtype)
        return self.typed(self.layout("NumericalColumn", size, data, mask), self.dtype(dtype))

    def categorical(self, values, mask):
        categories, frames = self.index(values.cat.categories)
        dtype = {"categories": categories, "ordered": values.cat.ordered}
        codes = values.cat.codes.to_numpy().astype("u1")
        if self.release < 22.06:
            header, data = self.child(codes)
            header = {"dtype": dtype, "data": header, "data_frames_count": 1}
            return {**header, **({"mask": {}} if mask else {})}, [*frames, *data, *mask]
        parts = (codes, mask, (), 5) if self.release > 26 else (None, mask, [self.child(codes)])
        return self.typed(self.layout("CategoricalColumn", len(codes), *parts), dtype, frames)

    def columns(self, name, names, columns):
        written = list(map(self.column, columns))
        header = {**self.kind(name), "columns": [header for header, _ in written]}
        header |= {"column_names": self.nested(tuple(names)), "is-cuda": [True]}
        return header, [frame for _, frames in written for frame in frames]

    def index(self, index):
        name = {"name": self.nested(index.name)}
        if isinstance(index, pd.RangeIndex):
            ends = {"start": index.start, "stop": index.stop, "step": index.step}
            return {**self.kind("index.RangeIndex"), **name, "index_column": ends}, []
        if isinstance(index, pd.MultiIndex):
            if self.release > 21:
                levels = map(index.get_level_values, range(index.nlevels))
                return self.columns("multiindex.MultiIndex", index.names, levels)
            header, frames = self.table(index.to_frame(index=False))
            names = {"names": self.nested(index.names), "source_data": header}
            return {**self.kind("multiindex.MultiIndex"), **names}, frames
        if self.release > 22:
            return self.columns("index.Index", [index.name], [index])
        header, frames = self.column(index)
        return {**self.kind("index.GenericIndex"), **name, "index_column": header}, frames

    def table(self, obj):
        if isinstance(obj, pd.DataFrame):
            header, frames = self.columns("dataframe.DataFrame", obj, (obj[name] for name in obj))
        elif self.release > 22:
            header, frames = self.columns("series.Series", [obj.name], [obj])
        else:
            column, frames = self.column(obj)
            header = {**self.kind("series.Series"), "name": self.nested(obj.name), "column": column}
        index, first = self.index(obj.index)
        return {**header, "index": index}, first + frames

    def __call__(self, obj):
        if isinstance(obj, pd.Index):
            return serialized("cudf.core.index.Index", *self.index(obj))
        name = type(obj).__name__
        return serialized(f"cudf.core.{name.lower()}.{name}", *self.table(obj))

    def series_of(self, column):
        obj = self(pd.Series(np.zeros(3)))
        obj.reduced[1][0]["columns"], obj.reduced[1][1][:] = [column[0]], column[1]
        return obj


FRAME = pd.DataFrame(
    {
        "whole": np.array([1, 2, 3], "i2"),
        "large": pd.array([2**62 + 1, None, -1], "Int64"),
        "real": np.array([0.5, np.nan, 2], "f4"),
        "flag": [True, False, True],
        "maybe": pd.array([None, False, True], "boolean"),
        "text": ["größe", None, ""],
        "grade": pd.Categorical(["low", None, "high"], ["low", "high"], ordered=True),
        "number": pd.Categorical([7, 9, 7]),
        "when": np.array(["2020-01-02T03", "NaT", "1969-01-01"], "M8[ms]"),
        "long": np.array([1, 2, "NaT"], "m8[s]"),
    }
)
OBJECTS = [
    FRAME,
    FRAME.set_index("text"),
    FRAME.set_index(["whole", "number"]),
    FRAME.iloc[:0, :1],
    FRAME.iloc[::2, 2:4],
    FRAME["grade"],
    FRAME.set_index("when")["real"],
    pd.DataFrame({("a", "x"): [1], ("a", "y"): [2]}),
    pd.Index(["a", "b"], name="letters"),
    pd.RangeIndex(2, 9, 3),
]


def assert_same(found, expected):
    kind = (
        "index" if isinstance(expected, pd.Index) else "frame" if expected.ndim == 2 else "series"
    )
    getattr(pd.testing, f"assert_{kind}_equal")(found, expected)


@pytest.mark.parametrize("release", RELEASES)
def test_frames_series_and_indexes_become_pandas_own_by_every_route(release, tmp_path):
    written = list(map(Writer(release), OBJECTS))
    (path := tmp_path / "old.pkl").write_bytes(saved(written))
    gpupickle.convert(path, tmp_path / "new.pkl")
    for found in (
        gpupickle.load(path),
        gpupickle.load(path, **SAFE),
        gpupickle.loads(saved(written, lambda obj: gpupickle.dumps(obj, by_value=False))),
        pickle.loads((tmp_path / "new.pkl").read_bytes()),
    ):
        for each, expected in zip(found, OBJECTS, strict=True):
            assert_same(each, expected)


@pytest.mark.parametrize("release", [24.02, 26.04])
def test_times_keep_their_zone(release):
    times = FRAME["when"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    assert_same(gpupickle.loads(saved(Writer(release)(times))), times)


def test_a_slice_begins_at_its_offset():
    obj = Writer(26.02)(FRAME[["large", "text", "grade"]])
    obj.reduced[1][0]["index"]["index_column"]["start"] = 1
    for column in obj.reduced[1][0]["columns"]:
        column["plc_column"] |= {"offset": 1, "size": 2}
    assert_same(gpupickle.loads(saved(obj)), FRAME[["large", "text", "grade"]][1:])


@pytest.mark.parametrize("release", [24.12, 26.04])
def test_lists_and_decimals_become_python_objects(release):
    writer = Writer(release)
    children = [writer.child(np.array(each, "i4")) for each in ([0, 2, 2, 3], [7, 8, 9])]
    lists = writer.typed(
        writer.layout("ListColumn", 3, children=children), {"element-type": "int32"}
    )
    assert gpupickle.loads(saved(writer.series_of(lists))).tolist() == [[7, 8], [], [9]]
    dtype = {**writer.kind("dtypes.Decimal64Dtype"), "scale": 2}
    cents = writer.typed(writer.layout("Decimal64Column", 3, np.array([150, -1, 0])), dtype)
    expected = list(map(decimal.Decimal, ["1.50", "-0.01", "0"]))
    assert gpupickle.loads(saved(writer.series_of(cents))).tolist() == expected


def test_the_tools_agree_with_load():
    data = saved(Writer(24.02)(FRAME))
    weights = gpupickle.weights(io.BytesIO(data))
    for name in "whole", "real", "flag", "number", "when":
        np.testing.assert_array_equal(weights[name], FRAME[name].to_numpy())
    report = gpupickle.inspect(io.BytesIO(data))
    assert (report["missing"], report["may_need_gpu"]) == ([], [])
    with pytest.raises(gpupickle.UnsafeError) as refusal:
        gpupickle.loads(data, safe=True)
    assert refusal.value.names == report["unsafe"] == ["pandas.DataFrame"]


def test_a_pickle_in_a_header_is_read_under_the_rules_of_the_file(tmp_path):
    obj = Writer(22.06)(FRAME)
    obj.reduced[1][0]["column_names"] = pickle.dumps(Reduced(open, (str(tmp_path / "ran"), "w")))
    with pytest.raises(gpupickle.UnsafeError, match="open"):
        gpupickle.loads(saved(obj), **SAFE)
    assert any("open" in name for name in gpupickle.inspect(io.BytesIO(saved(obj)))["unsafe"])
    assert not (tmp_path / "ran").exists()


def test_what_is_not_understood_is_refused():
    writer = Writer(24.12)
    dtype = {**writer.kind("dtypes.StructDtype"), "fields": {}}
    structs = writer.series_of(writer.typed(writer.layout("StructColumn", 3), dtype))
    short, extra = writer(FRAME["text"]), writer(FRAME["whole"])
    short.reduced[1][1][0] = np.zeros(1, "u1")
    extra.reduced[1][1].append(np.zeros(1, "u1"))
    for obj, reason in (
        (structs, "StructDtype"),
        (short, "outside its data"),
        (extra, "more buffers"),
    ):
        with pytest.raises(gpupickle.MissingCodeError, match=reason):
            gpupickle.loads(saved(obj))
        assert isinstance(gpupickle.loads(saved(obj), missing="stub"), gpupickle.Missing)


@pytest.mark.parametrize("options", [{}, SAFE], ids=["trusted", "safe"])
def test_the_proxies_of_cudf_pandas_give_what_they_wrap(options):
    def proxy(wrapped):
        maker = instance(
            "cudf.pandas.fast_slow_proxy._PickleConstructor",
            _type=named("cudf.pandas._wrappers.pandas.DataFrame"),
        )
        type(maker).__call__ = lambda self: None
        return Reduced(maker, (), saved(wrapped))

    data = saved([proxy(FRAME), proxy(Writer(24.12)(FRAME))])
    for found in gpupickle.loads(data, **options):
        assert_same(found, FRAME)


def test_a_label_encoder_takes_its_classes_from_a_series():
    def encoder(*classes):
        name, classes = "preprocessing.LabelEncoder.LabelEncoder", Writer(24.02)(pd.Series(classes))
        return saved(estimator(name, 24.02, classes_=classes))

    assert gpupickle.loads(encoder("a", "b")).transform(["b", "a"]).tolist() == [1, 0]
    with pytest.raises(gpupickle.MissingCodeError, match="not in order"):
        gpupickle.loads(encoder(2, 1))
    with pytest.raises(gpupickle.MissingCodeError, match="must be trusted"):
        gpupickle.loads(encoder("a", "b"), safe=True, trusted=["sklearn"])


@needs_corpus
@pytest.mark.parametrize("release", ["0.16", "22.06", "24.12"])
def test_a_real_frame_is_what_cudfs_own_test_expects(release):
    frame = gpupickle.load(CORPUS / "tabular" / "real" / f"cudf-{release}-frame.pkl")
    assert_same(frame, pd.DataFrame({"a": ["hi", "hello", "world", None]}))
