"""Reading a dataset whose columns were saved to a database."""

import os
from collections.abc import Sequence
from typing import Any

from caffe2.python import core, workspace
from caffe2.python.dataio import Reader
from caffe2.python.dataset import Dataset
from caffe2.python.schema import Field, NewRecord, from_column_list


class DBFileReader(Reader):
    """Loads the columns `field_names`, by default all, into memory. With `loop_over`, it shuffles and never ends."""

    default_name_suffix = "db_file_reader"

    def __init__(
        self,
        db_path: str,
        db_type: str,
        name: str | None = None,
        batch_size: int = 100,
        loop_over: bool = False,
        field_names: Sequence[str] | None = None,
    ) -> None:
        self.db_path = os.path.expanduser(db_path)
        self.db_type = db_type
        self.name = name or f"{os.path.basename(self.db_path)}_{self.default_name_suffix}"
        self.batch_size = batch_size
        self.loop_over = loop_over
        super().__init__(self._find_schema(field_names))
        net = core.Net(self.name)
        with core.NameScope(str(net)):
            self.ds = Dataset(NewRecord(net, self.schema()), str(net))
        self.ds_reader: Any = None

    def _database(self) -> dict[str, Any]:
        return {"db": self.db_path, "db_type": self.db_type, "absolute_path": True}

    def _find_schema(self, field_names: Sequence[str] | None) -> Field:
        if field_names:
            return from_column_list(field_names)
        scratch = workspace.Workspace()
        scratch.run(core.CreateOperator("Load", [], [], load_all=True, **self._database()))
        names = sorted(scratch.blobs)
        arrays = [scratch.fetch_blob(name) for name in names]
        types = [(str if array.dtype == object else array.dtype, array.shape[1:]) for array in arrays]
        return from_column_list(names, [dtype if shape == () else (dtype, shape) for dtype, shape in types])

    def setup_ex(self, init_net: core.Net, finish_net: core.Net | None) -> None:
        if self.ds_reader is not None:
            self.ds_reader.reset(init_net)
            return
        init_net.Load([], self.ds.get_blobs(), source_blob_names=self.ds.field_names(), **self._database())
        if self.loop_over:
            self.ds_reader = self.ds.random_reader(init_net, batch_size=self.batch_size, loop_over=True)
            self.ds_reader.sort_and_shuffle(init_net)
            self.ds_reader.computeoffset(init_net)
        else:
            self.ds_reader = self.ds.reader(init_net, batch_size=self.batch_size)

    def read(self, read_net: core.Net) -> tuple[Any, Any]:
        assert self.ds_reader is not None, f'the reader of "{self.db_path}" has loaded nothing; call setup_ex first'
        has_ended, columns = self.ds_reader.read(read_net)
        return has_ended, columns
