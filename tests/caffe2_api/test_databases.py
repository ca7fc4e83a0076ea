"""Databases, checkpoints and exported predictors."""

import struct

import lmdb
import numpy as np
import pytest
from records import examples, read, run, write

import demitasse
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, optimizer, workspace
from caffe2.python.predictor import mobile_exporter, predictor_exporter

C = workspace.C
KINDS = pytest.mark.parametrize("kind", ["minidb", "lmdb", "leveldb"])


def random_records(count):
    """Long keys make a deep tree, and the values lie on both sides of the size that fits a page."""
    rng = np.random.default_rng(count)
    return {rng.bytes(rng.integers(8, 512)): rng.bytes(rng.choice([0, 9, 1700, 4080, 9000])) for _ in range(count)}


@pytest.mark.parametrize("count", [0, 1, 30, 1500])
def test_lmdb_is_that_of_the_library(tmp_path, count):
    records = random_records(count)
    with lmdb.open(write("lmdb", tmp_path / "db", records.items()), map_size=1 << 28) as theirs:
        with theirs.begin() as transaction:
            assert list(transaction.cursor()) == sorted(records.items())
            assert all(transaction.get(key) == value for key, value in records.items())
        with theirs.begin(write=True) as transaction:
            for key in list(records)[::2]:
                assert transaction.delete(key)
                del records[key]
            for key, value in random_records(count + 1).items():
                transaction.put(key, records.setdefault(key, value))
    assert list(read(tmp_path / "db")) == sorted(records.items())


@KINDS
def test_records_can_be_added_later(tmp_path, kind):
    write(kind, tmp_path / "db", [("a", "1")])
    assert list(read(write(kind, tmp_path / "db", [("b", "2")], C.Mode.write))) == [(b"a", b"1"), (b"b", b"2")]


@KINDS
def test_blobs_come_back_as_they_were_saved(tmp_path, kind):
    blobs = {name: np.arange(60).reshape(3, 20).astype(name) for name in ["float16", "float64", "int8", "bool"]}
    blobs |= {"empty": np.zeros((0, 3), np.float32), "one": np.array(4), "words": np.array([b"a", b"\xff"], object)}
    workspace.ResetWorkspace(str(tmp_path))
    for name, value in blobs.items():
        workspace.FeedBlob(name, value)
    run("Save", blobs, db="db", db_type=kind, chunk_size=5)
    workspace.ResetWorkspace()
    run("Load", db=str(tmp_path / "db"), db_type=kind, load_all=True, add_prefix="old/")
    for name, value in blobs.items():
        np.testing.assert_array_equal(workspace.FetchBlob(f"old/{name}"), value, strict=True)


@KINDS
def test_a_save_that_fails_leaves_the_old_file(tmp_path, kind):
    place = {"db": str(tmp_path / "db"), "db_type": kind}
    workspace.FeedBlob("x", np.ones(3))
    run("Save", ["x"], **place)
    files = sorted(tmp_path.rglob("*"))
    workspace.FeedBlob("x", np.zeros(3))
    run("CreateBlobsQueue", [], ["queue"])
    with pytest.raises(RuntimeError, match='"queue": a queue cannot be saved'):
        run("Save", ["x", "queue"], **place)
    assert sorted(tmp_path.rglob("*")) == files
    np.testing.assert_array_equal(run("Load", [], ["x"], **place), [np.ones(3)])


def chunk(size, begin, end):
    tensor = caffe2_pb2.TensorProto(dims=[size], float_data=[1, 2], segment={"begin": begin, "end": end})
    return f"x#%{begin}", caffe2_pb2.BlobProto(type="Tensor", tensor=tensor).SerializeToString()


@pytest.mark.parametrize(
    ("records", "complaint"),
    [
        ([chunk(1 << 50, 0, 2)], "declares 1125899906842624 elements, but its chunks hold 2"),
        ([chunk(1 << 50, 0, 1 << 50)], '"x"'),
        ([chunk(4, 0, 2), chunk(4, 1, 3)], "overlap"),
    ],
)
def test_declared_sizes_are_checked(tmp_path, records, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        run("Load", [], ["x"], db=write("minidb", tmp_path / "db", records))


def test_damaged_files_are_errors(tmp_path):
    (tmp_path / "cut").write_bytes(struct.pack("<ii", 1, 1 << 30) + b"k")
    with pytest.raises(RuntimeError, match="declares 1073741824 bytes at 9, but ends at 9"):
        list(read(tmp_path / "cut"))

    write("lmdb", tmp_path / "db", random_records(40).items())
    file = tmp_path / "db" / "data.mdb"
    file.write_bytes(file.read_bytes()[:-10_000])
    with pytest.raises(RuntimeError, match="not a whole database"):
        list(read(tmp_path / "db"))


def test_a_strangers_damaged_lmdb_is_an_error_and_no_crash(tmp_path):
    names = [f"w{number}" for number in range(30)]
    for name in names:
        workspace.FeedBlob(name, np.ones(100, np.float32))
    run("Save", names, db=str(tmp_path / "db"), db_type="lmdb")
    (tmp_path / "net").write_text('op { input: ["x", "w0"] output: "y" type: "Add" }')
    file = tmp_path / "db" / "data.mdb"
    whole, rng, failures = file.read_bytes(), np.random.default_rng(0), 0
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[4096 * rng.integers(len(whole) // 4096) + rng.integers(32)] = rng.integers(256)
        file.write_bytes(damaged)
        try:
            demitasse.load(file, tmp_path / "net")
        except RuntimeError as error:
            failures += "not a whole database" in str(error)
    assert failures > 10


@pytest.mark.parametrize(
    ("header_size", "version", "cause"), [(16, 2, "version 2 of"), (24, 3, "version 3 of"), (12, 1, "32-bit")]
)
def test_another_version_of_lmdb_is_named(tmp_path, header_size, version, cause):
    (tmp_path / "data.mdb").write_bytes((bytes(header_size) + struct.pack("<II", 0xBEEFC0DE, version)).ljust(8192))
    for attempt in (
        lambda: list(read(tmp_path)),
        lambda: write("lmdb", tmp_path, []),
        lambda: demitasse.load(tmp_path),
    ):
        with pytest.raises(RuntimeError, match=cause):
            attempt()


@KINDS
def test_an_empty_checkpoint_is_an_error(tmp_path, kind):
    with pytest.raises(RuntimeError, match="the database is empty"):
        run("Load", db=write(kind, tmp_path / "db", []), load_all=True)


def test_a_shard_goes_round_its_records(tmp_path):
    db = write("minidb", tmp_path / "db", examples([np.array(number)] for number in range(7)))
    run("CreateDB", [], ["reader"], db=db, num_shards=3, shard_id=1)
    assert run("TensorProtosDBInput", ["reader"], ["x"], batch_size=5)[0].tolist() == [1, 4, 1, 4, 1]


@KINDS
@pytest.mark.parametrize("creates_net_first", [False, True])
def test_a_resumed_run_with_dropout_ends_with_the_same_weights(tmp_path, kind, creates_net_first):
    rng = np.random.default_rng(0)
    rows = [(rng.standard_normal(4, np.float32), np.array(rng.integers(3), np.int32)) for _ in range(23)]
    model = model_helper.ModelHelper("resumed")
    data, label = brew.db_input(model, ["data", "label"], 5, write(kind, tmp_path / "db", examples(rows)), kind)
    thinned = brew.dropout(model, data, "thinned", is_test=False)
    _, loss = model.SoftmaxWithLoss([brew.fc(model, thinned, "fc", 4, 3), label], ["softmax", "loss"])
    model.AddGradientOperators([loss])
    optimizer.build_adam(model, 0.1)
    state = ["optimizer_iteration"]
    state += [name for op in model.param_init_net.Proto().op for name in op.output if name not in state]
    model.Checkpoint(state, [], db=str(tmp_path / "step_%03d"), db_type=kind, every=4)
    model.net.set_rand_seed(1)

    def start():
        workspace.ResetWorkspace()
        workspace.RunNetOnce(model.param_init_net)
        workspace.CreateNet(model.net)

    def resume(**options):
        start() if creates_net_first else workspace.ResetWorkspace()
        run("Load", db=str(tmp_path / "step_008"), db_type=kind, load_all=True, **options)
        if not creates_net_first:
            workspace.CreateNet(model.net)
        workspace.RunNet(model.net, 3)
        return workspace.FetchBlob("fc_w")

    start()
    workspace.RunNet(model.net, 11)
    uninterrupted, blobs = workspace.FetchBlob("fc_w"), workspace.Blobs()
    np.testing.assert_array_equal(resume(), uninterrupted)
    assert workspace.Blobs() == blobs
    assert not np.array_equal(resume(random_state=False), uninterrupted)


def test_save_holds_the_generators_only_if_it_is_asked_to(tmp_path):
    net = core.Net("drawing")
    net.UniformFill([], "x", shape=[3])
    net.set_rand_seed(1)
    workspace.CreateNet(net)
    workspace.RunNet(net)
    run("Save", ["x"], db=str(tmp_path / "plain"), db_type="minidb")
    run("Save", ["x"], db=str(tmp_path / "full"), db_type="minidb", random_state=True)
    assert [key for key, _ in read(tmp_path / "plain")] == [b"x#%0"]
    workspace.RunNet(net)
    second = workspace.FetchBlob("x")
    run("Load", [], ["x"], db=str(tmp_path / "full"), random_state=True)
    workspace.RunNet(net)
    np.testing.assert_array_equal(workspace.FetchBlob("x"), second)


@pytest.fixture
def normalised():
    """A model whose running statistics are not among its `params`, with an input and its result."""
    rng = np.random.default_rng(0)
    model = model_helper.ModelHelper("normalised")
    brew.spatial_bn(model, brew.conv(model, "data", "conv", 2, 3, 1), "y", 3, is_test=True)
    workspace.RunNetOnce(model.param_init_net)
    for name in model.GetComputedParams():
        workspace.FeedBlob(name, rng.random(3, np.float32) + 1)
    workspace.FeedBlob("data", x := rng.random((2, 2, 4, 4), np.float32))
    workspace.RunNetOnce(model.net)
    return model, x, workspace.FetchBlob("y")


@pytest.mark.parametrize("kind", ["minidb", "lmdb"])
def test_a_predictor_database_loads_both_ways(tmp_path, normalised, kind):
    model, x, y = normalised
    export = predictor_exporter.PredictorExportMeta(model.net, model.params, ["data"], ["y"])
    predictor_exporter.save_to_db(kind, tmp_path / "db", export)
    loaded = demitasse.load(tmp_path / "db")
    np.testing.assert_allclose(loaded(x[:1]).numpy(), y[:1], atol=1e-5)
    workspace.ResetWorkspace()
    net = predictor_exporter.prepare_prediction_net(tmp_path / "db", kind)
    workspace.FeedBlob("data", x)
    workspace.RunNet(net)
    np.testing.assert_allclose(workspace.FetchBlob("y"), y, atol=1e-5)


def test_a_mobile_export_keeps_running_statistics(normalised):
    model, x, y = normalised
    predictor = workspace.Predictor(*mobile_exporter.Export(workspace, model.net, model.params))
    np.testing.assert_allclose(predictor.run([x])[0], y, atol=1e-5)


def test_a_checkpoint_stands_in_for_an_init_net(tmp_path, normalised):
    model, x, y = normalised
    run("Save", model.GetAllParams(), db=str(tmp_path / "weights"), db_type="minidb")
    (tmp_path / "net.pb").write_bytes(model.net.Proto().SerializeToString())
    np.testing.assert_allclose(demitasse.load(tmp_path)(x).numpy(), y, atol=1e-5)


def test_a_model_touches_files_only_if_it_is_trusted(tmp_path):
    net = core.Net("saving")
    net.Save(net.Relu("x", "y"), [], db=str(tmp_path / "saved"), db_type="minidb")
    (tmp_path / "net.pb").write_bytes(net.Proto().SerializeToString())
    with pytest.raises(RuntimeError, match="touch files"):
        demitasse.load(tmp_path / "net.pb", outputs=["y"])
    demitasse.load(tmp_path / "net.pb", outputs=["y"], trusted=True)(np.ones(2, np.float32))
    assert [key for key, _ in read(tmp_path / "saved")] == [b"y#%0"]
