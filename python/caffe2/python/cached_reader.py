"""A reader that keeps a slow reader's records in a database."""

import os
from collections.abc import Sequence

from caffe2.python import core
from caffe2.python.dataio import Reader
from caffe2.python.dataset import Dataset
from caffe2.python.db_file_reader import DBFileReader
from caffe2.python.pipeline import pipe
from caffe2.python.schema import Field
from caffe2.python.task import Cluster, TaskGroup


class CachedReader(DBFileReader):
    """Run `build_cache_step()` before reading."""

    default_name_suffix = "cached_reader"

    def __init__(
        self,
        original_reader: Reader,
        db_path: str,
        db_type: str = "LevelDB",
        name: str | None = None,
        batch_size: int = 100,
        loop_over: bool = False,
    ) -> None:
        self.original_reader = original_reader
        super().__init__(db_path, db_type, name, batch_size, loop_over)

    def _find_schema(self, field_names: Sequence[str] | None) -> Field:
        return self.original_reader.schema().clone_schema()

    def build_cache_step(self, overwrite: bool = False) -> core.ExecutionStep:
        """A step that copies the original reader to the database. It does nothing if the database exists."""
        if os.path.exists(self.db_path) and not overwrite:
            return core.execution_step("build_cache", [])
        clearing = core.Net("clear_cache")
        cache = Dataset(self.schema().clone_schema())
        with core.NameScope(str(clearing)):
            cache.init_empty(clearing)
        with Cluster(), TaskGroup() as copying:
            pipe(self.original_reader, cache.writer())
        saving = core.Net("save_cache")
        saving.Save(cache.get_blobs(), [], blob_name_overrides=cache.field_names(), **self._database())
        steps = [clearing, copying.to_task().get_step(), saving]
        return core.execution_step("build_cache", steps, create_workspace=True)
