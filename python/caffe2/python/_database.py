"""Reading and writing the records of a database, as `workspace.C.create_db`."""

import enum
import os
import weakref

from demitasse import _native


class Mode(enum.Enum):
    """`write` adds to the records that are there, and `new` starts with none."""

    read = 0
    write = 1
    new = 2


class Transaction:
    """Adds records. They are on the disk, and readers see them, once `commit` returns. Dropping it commits too."""

    def __init__(self, database: "DB", writer: _native.DatabaseWriter) -> None:
        self._database, self._writer = database, writer

    def put(self, key: str | bytes, value: str | bytes) -> None:
        self._writer.put(*(part.encode() if isinstance(part, str) else bytes(part) for part in (key, value)))

    def commit(self) -> None:
        self._writer.commit()

    __del__ = commit


class DB:
    """An open database. It is closed when it is dropped, or at the latest when Python exits."""

    def __init__(self, db_type: str, source: str | os.PathLike[str], mode: Mode) -> None:
        self._path = os.fspath(source)
        self._writer: _native.DatabaseWriter | None = None
        if mode is Mode.read:
            self.new_cursor()
        else:
            self._writer = _native.DatabaseWriter(db_type, self._path, mode is Mode.write)
            weakref.finalize(self, self._writer.close)

    def new_cursor(self) -> _native.DatabaseCursor:
        if self._writer is not None:
            raise RuntimeError(f"{self._path} is open for writing, so it has no cursor")
        return _native.DatabaseCursor(self._path)

    def new_transaction(self) -> Transaction:
        if self._writer is None:
            raise RuntimeError(f"{self._path} is open for reading, so it has no transaction")
        return Transaction(self, self._writer)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def create_db(db_type: str, source: str | os.PathLike[str], mode: Mode) -> DB:
    return DB(db_type, source, mode)


def registered_dbs() -> list[str]:
    return ["leveldb", "lmdb", "minidb"]
