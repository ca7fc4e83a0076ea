import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from caffe2.python import core, dataio, schema, workspace
from caffe2.python.cached_reader import CachedReader
from caffe2.python.checkpoint import Job, JobRunner, MultiNodeCheckpointManager
from caffe2.python.dataset import Dataset
from caffe2.python.db_file_reader import DBFileReader
from caffe2.python.net_builder import ops
from caffe2.python.pipeline import pipe
from caffe2.python.queue_util import Queue
from caffe2.python.session import LocalSession
from caffe2.python.task import Node, Task, TaskGroup, WorkspaceType


def numbers(values):
    net = core.Net("numbers")
    with core.NameScope(str(net)):
        record = schema.NewRecord(net, schema.Struct(("n", np.int64)))
    schema.FeedRecord(record, [np.int64(values)])
    return Dataset(record)


def drain(make_source, **threads):
    sink = numbers([])
    with TaskGroup() as group:
        pipe(make_source(), sink.writer(), **threads)
    LocalSession().run(group)
    return workspace.FetchBlob(sink.get_blobs()[0]).tolist()


def doubled(record):
    return schema.Struct(("n", ops.Add([record.n(), record.n()])))


@pytest.mark.parametrize("threads", [{}, {"num_threads": 3}, {"num_runtime_threads": 3}, {"num_threads": 0}])
def test_every_batch_passes_each_stage_once(threads):
    source = numbers(range(500))
    found = drain(lambda: pipe(source.reader(batch_size=7), processor=doubled, **threads), num_threads=2)
    assert sorted(found) == list(range(0, 1000, 2))


def test_a_net_is_a_processor():
    net = core.Net("square")
    n = net.set_input_record(schema.Struct(("n", np.int64))).n()
    net.set_output_record(schema.Struct(("n", net.Mul([n, n]))))
    assert sorted(drain(lambda: pipe(numbers(range(50)), processor=net, num_threads=2))) == [n * n for n in range(50)]


def test_a_queue_stays_open_until_its_last_writer_is_done():
    def merged():
        queue = Queue(2)
        pipe(numbers([-1]), queue)
        return pipe(dataio.ReaderWithDelay(numbers(range(5)).reader(), 0.01), queue)

    assert sorted(drain(merged)) == list(range(-1, 5))


def test_a_consumer_that_stops_ends_an_endless_producer():
    def until_five(record):
        ops.stop_if(ops.GE([record.iter(), ops.Const(5, dtype=np.int64)]))
        return schema.Struct(("n", ops.FlattenToVec(record.iter())))

    assert drain(lambda: pipe(pipe(dataio.CounterReader(), capacity=2), processor=until_five)) == list(range(5))


def test_a_failing_stage_ends_the_others():
    def fail(record):
        ops.ThrowException([], [], message="bad batch")

    with TaskGroup() as group:
        pipe(pipe(dataio.CounterReader(), capacity=1), processor=fail)
    with pytest.raises(RuntimeError, match="bad batch"):
        LocalSession().run(group)


@pytest.mark.parametrize("kind", ["LevelDB", "minidb"])
def test_a_cache_is_built_once_and_can_be_read_alone(tmp_path, kind):
    path = str(tmp_path / "cache")
    for count in 30, 60:
        reader = CachedReader(numbers(range(count)).reader(), path, kind, batch_size=8)
        LocalSession().run(reader.build_cache_step())
        assert drain(lambda reader=reader: reader) == list(range(30))
    assert drain(lambda: DBFileReader(path, kind)) == list(range(30))
    assert len(drain(lambda: dataio.ReaderWithLimit(DBFileReader(path, kind, None, 10, loop_over=True), 7))) == 70


def test_a_job_resumes_from_each_epoch_in_a_new_workspace(tmp_path):
    totals = []
    with Job() as job:
        for node in "ab":
            with Node(node), core.NameScope(node):
                with job.init_group, Task():
                    record = schema.ConstRecord(ops, schema.Struct(("n", np.arange(10))))
                    reader = dataio.ReaderWithLimit(Dataset(record).reader(ops), 4)
                    totals.append(ops.Const([0], dtype=np.int64))
                pipe(reader, processor=lambda batch: ops.net().Add([totals[-1], batch.n()], totals[-1]) and None)
                job.add_stop_condition(reader.data_finished())
    for start in None, 0, 1, 2:
        home = workspace.Workspace()
        runner = JobRunner(job, MultiNodeCheckpointManager(tmp_path, "minidb"), start)
        assert runner.train(LocalSession(home)) == 3
        assert [home.fetch_blob(total).item() for total in totals] == [45, 45]
    assert runner.load_blobs_from_checkpoints(totals, 1, LocalSession(home))
    assert home.fetch_blob(totals[1]) == 6
    assert not runner.load_blobs_from_checkpoints(totals, 4, LocalSession(home))


def test_a_source_that_is_no_reader_is_named():
    with TaskGroup(WorkspaceType.GLOBAL), pytest.raises(ValueError, match="but got list"):
        pipe([1, 2])


def test_the_recommender_ends_the_same_after_a_kill(tmp_path):
    def command(name):
        return [sys.executable, Path(__file__).parents[2] / "examples" / "recommender.py", tmp_path / name]

    whole = subprocess.check_output(command("whole"), text=True)
    assert float(whole.split("%")[0].split()[-1]) > 97
    with subprocess.Popen(command("killed")) as process:
        while process.poll() is None and not (tmp_path / "killed" / "trainer.1").exists():
            time.sleep(0.002)
        process.kill()
    assert subprocess.check_output(command("killed"), text=True).startswith("resuming after epoch")
    assert (tmp_path / "killed" / "init_net.pb").read_bytes() == (tmp_path / "whole" / "init_net.pb").read_bytes()
