import pickle

import numpy as np
import pytest

from caffe2.python import core, schema, workspace

ROW = schema.Struct(
    ("label", np.int32),
    ("place:position", schema.Scalar((np.float32, (2,)))),
    ("scores", schema.Map(np.int64, np.float32)),
)


def test_a_record_is_rebuilt_from_its_columns():
    names = ["label", "place:position", "scores:lengths", "scores:values:keys", "scores:values:values"]
    assert (ROW.field_names(), ROW.scores.keys.id(), ROW.scores.slice()) == (names, 3, slice(2, 5))
    assert schema.from_column_list(names, ROW.field_types()) == pickle.loads(pickle.dumps(ROW)) == ROW


def test_structs_add_and_subtract_by_nested_name():
    extra = schema.Struct(("place:name", str))
    assert (ROW + extra).place.field_names() == ["position", "name"]
    assert ROW + extra - extra == ROW
    with pytest.raises(TypeError, match="label"):
        ROW + ROW


def test_records_go_in_and_out_of_a_workspace():
    net = core.Net("rows")
    record = schema.InitEmptyRecord(net, ROW)
    workspace.RunNetOnce(net)
    assert schema.FetchRecord(record).place.position().shape == (0, 2)
    schema.FeedRecord(record, schema.from_blob_list(ROW, [[1], [[2, 3]], [2], [7, 8], [0.5, 0.25]]))
    keys = schema.FetchRecord(record).scores.keys()
    assert (keys.dtype, keys.tolist()) == (np.int64, [7, 8])


def test_a_net_is_bound_to_another_record():
    net = core.Net("double")
    inputs = net.set_input_record(schema.Struct(("x", np.float32)))
    net.set_output_record(schema.Struct(("y", net.Add([inputs.x(), inputs.x()], "y"))))
    bound, _ = core.clone_and_bind_net(net, "bound", "p/", inputs=schema.Struct(("x", core.BlobReference("fed"))))
    workspace.FeedBlob("fed", np.float32([2]))
    workspace.RunNetOnce(bound)
    assert (bound.output_record().y(), workspace.FetchBlob("p/y")) == ("p/y", 4)
