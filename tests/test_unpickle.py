import contextlib
import io
import os
import pickle
import random
import tracemalloc
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model.importers.unpickle import unpickle

Row = namedtuple("Row", ["codes", "name"])

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(-9, 9), inner),
    max_leaves=20,
)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(PLAIN, st.sampled_from([3, 4, 5]))
def test_plain_values_come_back(value, protocol):
    assert unpickle(pickle.dumps(value, protocol), {}) == value


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize(
    "array",
    [
        np.arange(6).reshape(2, 3),
        np.asfortranarray(np.arange(6, dtype=np.float32).reshape(2, 3)),
        np.arange(6, dtype=">i2")[::2],
        np.zeros((0, 2), bool),
        np.array(1.5),
    ],
)
def test_arrays_come_back_also_when_shared(array, protocol):
    for copy in unpickle(pickle.dumps([array, array], protocol), {}):
        assert copy.dtype == array.dtype
        np.testing.assert_array_equal(copy, array, strict=True)


def test_numpy_1_scalars_sets_and_ordered_dicts():
    data = pickle.dumps([np.float32(0.5), np.int64(3), {7}, OrderedDict(a=1)], 3).replace(b"._core", b".core")
    assert unpickle(data, {}) == [0.5, 3, [7], {"a": 1}]


def test_a_stand_in_takes_the_place_of_a_class():
    codes, name = unpickle(pickle.dumps(Row(np.arange(3), "a.png")), {f"{__name__}.Row": lambda *fields: fields})
    assert (codes.tolist(), name) == ([0, 1, 2], "a.png")


def test_pickles_in_a_row():
    stream = io.BytesIO(pickle.dumps(1) + pickle.dumps("two") + b"rest")
    assert (unpickle(stream, {}), unpickle(stream, {}), stream.read()) == (1, "two", b"rest")


@pytest.mark.parametrize("protocol", [2, 4])
def test_another_global_is_named_and_not_run(tmp_path, protocol):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ValueError, match=r"\.mkdir', which is not allowed"):
        unpickle(pickle.dumps([Payload()], protocol), {})
    assert not (tmp_path / "ran").exists()


def test_a_stand_in_cannot_be_altered():
    def stand_in():
        return {}

    with pytest.raises(ValueError, match="damaged"):
        unpickle(b"\x80\x04cm\nf\n}\x8c\x01aK\x01sb.", {"m.f": stand_in})
    assert vars(stand_in) == {}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a binary pickle"),
        (b"<html>Quota exceeded</html>", "not a binary pickle"),
        (pickle.dumps(list(range(9)))[:-3], "cut short"),
        (pickle.dumps(np.array([None])), "only numbers"),
        (pickle.dumps({(1, 2): 3}), "dict key"),
        (b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b".", "cut short"),
        (b"\x80\x04\x96" + (2**40).to_bytes(8, "little") + b".", "cut short"),
        (b"\x80\x04Nr\xff\xff\xff\xffN.", "damaged"),
        (b"\x80\x04)" + b"\x85" * 20_000 + b".", "nests more than 64"),
        (b"\x80\x04]\x94h\x00a.", "contains itself"),
        (b"\x80\x04\x82\x01.", "opcode EXT1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_take_little_memory(data, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            unpickle(data, {})
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_steps_are_bounded():
    with pytest.raises(ValueError, match="1,000,000 steps"):
        unpickle(b"\x80\x04" + b"N" * 1_000_001, {})


def test_shared_values_are_not_expanded():
    value = []
    for _ in range(60):
        value = [value, value]
    first, second = unpickle(pickle.dumps(value), {})
    assert first is second


def test_any_damage_is_read_or_a_value_error():
    rng, read = random.Random(0), 0
    value = OrderedDict(a=np.eye(2), b=[np.float32(1), {1}, "text", (None, 2**70)])
    for _ in range(1500):
        data = bytearray(pickle.dumps(value, rng.choice([3, 4, 5])))
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        with contextlib.suppress(ValueError):
            unpickle(bytes(data), {})
            read += 1
    assert 0 < read < 750
