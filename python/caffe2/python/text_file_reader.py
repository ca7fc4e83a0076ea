"""Reading tab-separated text."""

from typing import Any

from caffe2.python import core
from caffe2.python.dataio import Reader
from caffe2.python.schema import Field, data_type_for_dtype


class TextFileReader(Reader):
    """Reads a line for each record. The schema's fields must be floats or strings."""

    def __init__(
        self, init_net: core.Net, filename: str, schema: Field, num_passes: int = 1, batch_size: int = 1
    ) -> None:
        super().__init__(schema)
        self._batch_size = batch_size
        types = list(map(data_type_for_dtype, schema.field_types()))
        self._reader = init_net.CreateTextFileReader([], filename=filename, num_passes=num_passes, field_types=types)

    def read(self, read_net: core.Net) -> tuple[Any, Any]:
        count = len(self.schema().field_names())
        columns = core.output_to_list(read_net.TextFileReaderRead(self._reader, count, batch_size=self._batch_size))
        return read_net.IsEmpty(columns[0]), columns
