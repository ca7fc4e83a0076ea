"""Writing and reading small databases."""

from caffe2.proto import caffe2_pb2
from caffe2.python import core, utils, workspace

C = workspace.C


def run(kind, inputs=(), outputs=(), **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(kind, list(inputs), list(outputs), **arguments))
    return workspace.FetchBlobs(outputs)


def write(kind, path, records, mode=C.Mode.new):
    database = C.create_db(kind, path, mode)
    transaction = database.new_transaction()
    for key, value in records:
        transaction.put(key, value)
    database.close()
    return str(path)


def read(path):
    cursor = C.create_db("any", path, C.Mode.read).new_cursor()
    while cursor.valid():
        yield cursor.key(), cursor.value()
        cursor.next()


def examples(rows):
    for number, row in enumerate(rows):
        protos = [value if hasattr(value, "dims") else utils.NumpyArrayToCaffe2Tensor(value) for value in row]
        yield f"{number:05}", caffe2_pb2.TensorProtos(protos=protos).SerializeToString()
