"""What a database holds after other writers, forks, kills and a full disk."""

import os
import shutil
import signal
import subprocess
import sys
import traceback

import pytest
from test_databases import KINDS, C, read, write

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def commit(database, *keys):
    transaction = database.new_transaction()
    for key in keys:
        transaction.put(key, key * 100)
    transaction.commit()


def keys(path):
    records = list(read(path))
    assert all(value == key * 100 for key, value in records)
    return sorted(key.decode() for key, _ in records)


def start_child(work):
    if child := os.fork():
        return child
    try:
        signal.alarm(60)
        work()
        os._exit(0)
    finally:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)


def succeeded(child):
    return os.waitpid(child, 0)[1] == 0


@KINDS
def test_two_writers_keep_each_others_commits(tmp_path, kind):
    first, second = (C.create_db(kind, tmp_path / "db", C.Mode.write) for _ in range(2))
    commit(first, "a")
    commit(second, "b")
    commit(first, "c")
    assert keys(tmp_path / "db") == ["a", "b", "c"]


@KINDS
def test_workers_commit_side_by_side_and_need_not_close(tmp_path, kind):
    database = C.create_db(kind, tmp_path / "db", C.Mode.new)
    names = [[f"{worker}{number}" for number in range(10)] for worker in "abc"]
    workers = [start_child(lambda own=own: [commit(database, name) for name in own]) for own in names]
    assert all([succeeded(worker) for worker in workers])  # noqa: C419
    database.close()
    assert keys(tmp_path / "db") == [name for own in names for name in own]


@KINDS
def test_a_child_does_not_commit_its_parents_records(tmp_path, kind):
    database = C.create_db(kind, tmp_path / "db", C.Mode.new)
    transaction = database.new_transaction()
    transaction.put("a", "a" * 100)
    assert succeeded(start_child(database.close))
    assert keys(tmp_path / "db") == []
    transaction.commit()
    assert keys(tmp_path / "db") == ["a"]


@KINDS
def test_a_cursor_keeps_its_records_through_rewrites_and_a_fork(tmp_path, kind):
    path, old = tmp_path / "db", [(b"%03d" % number, bytes([number]) * 3000) for number in range(50)]
    records = read(write(kind, path, old))
    assert next(records) == old[0]

    def read_on_and_rewrite():
        assert next(records) == old[1]
        records.close()
        for filler in b"xyz":
            write(kind, path, [(key, bytes([filler]) * 3000) for key, _ in old])

    assert succeeded(start_child(read_on_and_rewrite))
    write(kind, path, [("new", "new" * 100)])
    assert list(records) == old[1:]
    assert keys(path) == ["new"]


def test_a_deleted_lmdb_is_not_mistaken_for_the_new_one(tmp_path):
    records = read(write("lmdb", tmp_path / "db", [("a", ""), ("b", "")]))
    next(records)
    shutil.rmtree(tmp_path / "db")
    commit(C.create_db("lmdb", tmp_path / "db", C.Mode.new), "c")
    assert keys(tmp_path / "db") == ["c"]
    with pytest.raises(RuntimeError, match="deleted or replaced"):
        next(records)


@KINDS
@pytest.mark.parametrize("is_killed", [True, False], ids=["killed", "full"])
def test_a_commit_that_stops_at_any_byte_leaves_the_old_records(tmp_path, kind, is_killed):
    """At the limit on a file's size, the system kills the process in mid-write, or else fails the write."""
    resource = pytest.importorskip("resource")
    for room in [0, 4, 8, 50, 109, 150, 217] if kind != "lmdb" else [0, 4096, 5000]:
        path = tmp_path / str(room)
        commit(C.create_db(kind, path, C.Mode.new), "a")
        # A commit to a LevelDB writes only new files.
        size = 0 if kind == "leveldb" else (path if kind == "minidb" else path / "data.mdb").stat().st_size

        def run_out_of_room(path=path, limit=size + room):
            transaction = C.create_db(kind, path, C.Mode.write).new_transaction()
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_killed else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
            transaction.put("b", "b" * 100)
            transaction.put("c", "c" * 100)
            with pytest.raises(RuntimeError):
                transaction.commit()
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
            assert keys(path) == ["a"]
            transaction.commit()

        is_retried = succeeded(start_child(run_out_of_room))
        assert is_retried or is_killed
        commit(C.create_db(kind, path, C.Mode.write), "d")
        assert keys(path) == (["a", "b", "c", "d"] if is_retried else ["a", "d"])


def test_a_cut_off_minidb_is_not_added_to(tmp_path):
    write("minidb", path := tmp_path / "db", [("a", "1"), ("b", "2")])
    path.write_bytes(cut := path.read_bytes()[:-1])
    with pytest.raises(RuntimeError, match="its first 10 bytes are whole"):
        C.create_db("minidb", path, C.Mode.write)
    assert path.read_bytes() == cut


def test_the_lmdb_package_writes_between_our_commits(tmp_path):
    database = C.create_db("lmdb", tmp_path, C.Mode.new)
    commit(database, "a")
    program = "import lmdb\nwith lmdb.open('.') as env, env.begin(write=True) as t: t.put(b'b', b'b' * 100)"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    commit(database, "c")
    assert keys(tmp_path) == ["a", "b", "c"]


def test_an_lmdb_is_read_while_the_lmdb_package_has_it_open(tmp_path):
    commit(C.create_db("lmdb", tmp_path, C.Mode.new), "a")
    program = "import lmdb; env = lmdb.open('.'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) as other:
        other.stdout.readline()
        assert keys(tmp_path) == ["a"]
        other.communicate(b"\n")


@KINDS
def test_files_get_the_usual_permissions(tmp_path, kind):
    (tmp_path / "plain").touch()
    write(kind, tmp_path / "db", [("a", "1")])
    assert len({path.stat().st_mode for path in tmp_path.rglob("*") if path.is_file()}) == 1
