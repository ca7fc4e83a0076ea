"""LevelDB databases, against Google's library by way of plyvel."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from records import C, read, write

import demitasse

plyvel = pytest.importorskip("plyvel")

RNG = np.random.default_rng(0)
RECORDS = {b"%05d" % number: RNG.bytes(RNG.integers(50)) * 40 for number in RNG.permutation(3000)}


@pytest.fixture
def theirs(tmp_path):
    """Compressed tables on several levels, filters, deletions, and a log that no table holds yet."""
    with plyvel.DB(str(tmp_path / "db"), create_if_missing=True, write_buffer_size=1 << 18, bloom_filter_bits=10) as db:
        db.put(b"00007", b"overwritten")
        db.put(b"deleted", b"x")
        for key, value in RECORDS.items():
            db.put(key, value)
        db.delete(b"deleted")
    return tmp_path / "db"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("extension", [".ldb", ".sst"])
def test_their_database_is_read_and_left_untouched(theirs, extension):
    for table in list(theirs.glob("*.ldb")):
        table.rename(table.with_suffix(extension))
    before = contents(theirs)
    assert list(zip(read(theirs), read(theirs), strict=True)) == [(record,) * 2 for record in sorted(RECORDS.items())]
    assert contents(theirs) == before


def test_commits_from_several_threads_are_all_there_for_them(theirs):
    def commit(number):
        write("leveldb", theirs, [(b"new %d" % number, b"v" * number)], C.Mode.write)

    cursor = read(theirs)
    first = next(cursor)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(commit, range(12)))
    assert [first, *cursor] == sorted(RECORDS.items())
    with plyvel.DB(str(theirs), paranoid_checks=True) as db:
        assert dict(db) == RECORDS | {b"new %d" % number: b"v" * number for number in range(12)}
    write("leveldb", theirs, [("only", "one")])
    with plyvel.DB(str(theirs), paranoid_checks=True) as db:
        assert dict(db) == {b"only": b"one"}


@pytest.mark.parametrize("place", [0.0, 0.5, 0.995, 1.0, None])
def test_a_damaged_table_is_an_error_and_no_gap(theirs, place):
    # Every table is damaged, since a compaction that closing cut short can leave one that is never read.
    for table in theirs.glob("*.ldb"):
        data = bytearray(table.read_bytes())
        if place is None:
            del data[len(data) // 2 :]
        elif data:
            data[int(place * (len(data) - 1))] ^= 1
        table.write_bytes(data)
    with pytest.raises(RuntimeError, match=r'table "\d+\.ldb" cannot be read'):
        list(read(theirs))


def test_a_commit_after_a_kill_is_kept(tmp_path):
    folder = tmp_path / "db"
    write("leveldb", folder, [("a", "1")])
    write("leveldb", folder, [("b", "2" * 100)], C.Mode.write)
    (log,) = folder.glob("*.log")
    log.write_bytes(log.read_bytes()[:-50])
    write("leveldb", folder, [("c", "3")], C.Mode.write)
    assert list(read(folder)) == [(b"a", b"1"), (b"c", b"3")]


def test_a_database_without_its_manifest_is_refused(theirs, tmp_path):
    (tmp_path / "part").mkdir()
    shutil.copy(theirs / "CURRENT", tmp_path / "part")
    with pytest.raises(RuntimeError, match=r"part.*no usable LevelDB"):
        list(read(tmp_path / "part"))


def test_a_model_is_not_read_from_one(theirs):
    with pytest.raises(RuntimeError, match="never read from a LevelDB"):
        demitasse.load(theirs)
