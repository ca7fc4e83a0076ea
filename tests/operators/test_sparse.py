"""The operators of recommenders, against plain loops."""

import numpy as np
import pytest

from caffe2.python import core, dataset, schema, workspace

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def empty_workspace():
    workspace.ResetWorkspace()


def run(kind, *inputs, outputs=1, **arguments):
    """An input is an array, or the name of a blob."""
    names = [value if isinstance(value, str) else f"x{position}" for position, value in enumerate(inputs)]
    for name, value in zip(names, inputs, strict=True):
        if not isinstance(value, str):
            workspace.FeedBlob(name, value)
    results = [f"y{position}" for position in range(outputs)] if isinstance(outputs, int) else outputs
    workspace.RunOperatorOnce(core.CreateOperator(kind, names, results, **arguments))
    return workspace.FetchBlob(results[0]) if len(results) == 1 else workspace.FetchBlobs(results)


def lists(count, limit):
    lengths = rng.integers(0, 9, count, np.int32)
    return rng.integers(limit, size=lengths.sum()), lengths


def split(items, lengths):
    return np.split(items, lengths.cumsum()[:-1])


def decoded(table, bits):
    tail = 8 if bits == 8 else 4
    scale, bias = table[:, -tail:].copy().view(f"f{tail // 2}").astype(np.float32).T[..., None]
    codes = table[:, :-tail, None] >> np.arange(0, 8, bits) & (2**bits - 1)
    return codes.reshape(len(table), -1) * scale + bias, scale


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("width", [4, 100])
def test_quantised_tables(bits, width):
    values = rng.standard_normal((50, width), np.float32)
    values[7] = 1.5
    table = run(f"FloatToFused{bits}BitRowwiseQuantized", values)
    rows, scale = decoded(table, bits)
    assert (abs(rows - values) <= 0.51 * scale + 2e-3).all()
    np.testing.assert_allclose(run(f"Fused{bits}BitRowwiseQuantizedToFloat", table), rows, atol=1e-6)

    ids, lengths = lists(700, 50)
    weights = rng.random(len(ids), np.float32)
    found = run(f"SparseLengthsWeightedSumFused{bits}BitRowwise", table, weights, ids, lengths)
    np.testing.assert_allclose(found, [part.sum(0) for part in split(rows[ids] * weights[:, None], lengths)], atol=1e-5)

    mapping = rng.integers(-1, 50, 50, np.int32)
    mapping[::3] = -1
    picked = np.vstack([rows, np.zeros(width)])[mapping[ids]]
    found = run(f"SparseLengthsMean{bits}BitRowwiseSparse", table, ids, lengths, mapping)
    np.testing.assert_allclose(found, [part.sum(0) / max(len(part), 1) for part in split(picked, lengths)], atol=1e-5)


def test_greedy_quantisation_loses_less():
    values = rng.standard_normal((20, 256), np.float32)
    plain, greedy = (run("FloatToFused4BitRowwiseQuantized", values, engine=engine) for engine in ["", "GREEDY"])
    assert np.linalg.norm(decoded(greedy, 4)[0] - values) < 0.95 * np.linalg.norm(decoded(plain, 4)[0] - values)


def test_random_rounding_has_no_bias():
    values = np.tile(np.float32([0, 0.1, 0.45, 0.9, 1]), (4000, 1))
    seeded = core.DeviceOption(0, random_seed=1)
    table = run("FloatToFusedRandRowwiseQuantized", values, bitwidth=1, device_option=seeded)
    np.testing.assert_allclose(run("FusedRandRowwiseQuantizedToFloat", table).mean(0), values[0], atol=0.03)


TABLE, ONE = np.zeros((3, 12), np.uint8), np.int32([1])


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("SparseLengthsSumFused8BitRowwise", [TABLE, np.int64([3]), ONE]),
        ("SparseLengthsSum4BitRowwiseSparse", [TABLE, np.int64([1]), ONE, np.int32([0, 3])]),
        ("GatherFused8BitRowwise", [TABLE, np.int64([-1])]),
        ("LengthsGather", [np.float32([1]), ONE, np.int32([3])]),
        ("SegmentOneHot", [ONE, np.int64([3]), np.array(3)]),
    ],
)
def test_an_index_out_of_range_is_an_error(kind, inputs):
    with pytest.raises(RuntimeError, match=r"holds (3|-1), which"):
        run(kind, *inputs)


@pytest.mark.parametrize("optimizer", ["SparseAdagrad", "RowWiseSparseAdagrad"])
def test_a_fused_step_is_the_gradient_and_then_the_step(optimizer):
    table, (ids, lengths), rate = rng.standard_normal((9, 5), np.float32), lists(6, 9), np.float32([-0.1])
    squares = rng.random(9 if "Row" in optimizer else (9, 5), np.float32)
    weights, dy = rng.random(len(ids), np.float32), rng.standard_normal((6, 5), np.float32)
    spread = dy.repeat(lengths, 0)
    wanted = [
        *run(optimizer, table, squares, ids, spread * weights[:, None], rate, outputs=2),
        (spread * table[ids]).sum(1),
    ]
    fused = f"{optimizer}FusedWithSparseLengthsWeightedSumGradient"
    for found, value in zip(
        run(fused, table, squares, weights, ids, dy, rate, lengths, outputs=3), wanted, strict=True
    ):
        np.testing.assert_allclose(found, value, atol=1e-5)


# What the original Caffe2 gives.
@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "wanted"),
    [
        ("DenseVectorToIdList", [np.float32([[0.5, 2, -1, 0, -3]])], {"outputs": 2}, [[3], [0, 1, 4]]),
        ("PackSegments", [np.int32([1, 2]), np.float32([1, 2, 3])], {"pad_minf": 1}, [[1, -np.inf], [2, 3]]),
        ("Scale", [np.float64([1, 2**-40 + 1])], {"scale": 2.0}, [2, 2**-39 + 2]),
        ("StringJoin", [np.float32([[1.5, 100, 1e-5, -1234567]])], {}, [b"1.5,100,1e-05,-1.23457e+06,"]),
    ],
)
def test_corners(kind, inputs, arguments, wanted):
    assert [np.asarray(part).tolist() for part in run(kind, *inputs, **arguments)] == wanted


def test_a_quantile_has_its_share_of_the_values_at_or_below_it():
    assert run("Quantile", np.arange(1, 11, dtype=np.float32), quantile=0.3) == [3]


def test_an_index_keeps_its_numbers_through_a_checkpoint(tmp_path):
    words, place = np.array([b"b", b"a", b"b"], object), {"db": str(tmp_path / "db"), "db_type": "minidb"}
    run("StringIndexCreate", outputs=["index"])
    assert run("IndexGet", "index", words).tolist() == [1, 2, 1]
    run("IndexFreeze", "index", outputs=["index"])
    run("Save", "index", outputs=0, **place)
    workspace.ResetWorkspace()
    run("Load", outputs=["index"], **place)
    assert run("IndexGet", "index", np.array([b"a", b"new"], object)).tolist() == [2, 0]


def test_a_dataset_gives_back_each_record_once_in_a_shuffled_order():
    ids, lengths = lists(11, 100)
    record = schema.Struct(("number", np.int64), ("ids", schema.List(np.int64)))
    data, net = dataset.Dataset(record), core.Net("fill")
    data.init_empty(net)
    writer = data.writer(net)
    for number, items in enumerate(split(ids, lengths)):
        writer.write_record(
            net, schema.ConstRecord(net, schema.from_blob_list(record, [[number], [len(items)], items]))
        )
    reader = data.random_reader(net, batch_size=4)
    reader.sort_and_shuffle(net, shuffle_size=11)
    reader.computeoffset(net)
    batches = [reader.read(net) for _ in range(4)]
    workspace.RunNetOnce(net)
    assert [workspace.FetchBlob(has_ended) for has_ended, _ in batches] == [False, False, False, True]
    numbers, _, found = map(np.concatenate, zip(*(workspace.FetchBlobs(blobs) for _, blobs in batches), strict=True))
    assert sorted(numbers) == list(range(11))
    np.testing.assert_array_equal(found, np.concatenate([split(ids, lengths)[number] for number in numbers]))


def test_a_reservoir_holds_each_id_once():
    run("CreateMutex", outputs=["mutex"])
    run("CreateMap", outputs=["slots"], key_dtype=core.DataType.INT64)
    for name, value in {"kept": np.float32([]), "visited": np.array(0), "owners": np.int64([])}.items():
        workspace.FeedBlob(name, value)
    for ids in rng.integers(30, size=(20, 8)):
        inputs = "kept", "visited", ids.astype(np.float32), "mutex", ids, "slots", "owners"
        kept, _, _, owners = run(
            "ReservoirSampling", *inputs, outputs=["kept", "visited", "slots", "owners"], num_to_collect=6
        )
    assert kept.tolist() == owners.tolist()
    assert sorted(owners) == run("MapToKeyValue", "slots", outputs=2)[0].tolist() and len(owners) == 6


def test_a_vendors_operator_says_what_to_use():
    with pytest.raises(RuntimeError, match="from a Python operator"):
        workspace.RunOperatorOnce(core.CreateOperator("ATen", [], ["y"]))
