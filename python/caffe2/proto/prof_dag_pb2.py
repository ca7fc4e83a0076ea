"""The profiles that Caffe2's `prof_dag` nets wrote."""

from caffe2.proto._schema import define

_MESSAGES = {
    "TwoNumberStatsProto": {1: "optional float mean", 2: "optional float stddev", 3: "optional int64 count"},
    "BlobProfile": {1: "optional string name", 3: "optional caffe2.TwoNumberStatsProto bytes_used"},
    "ProfDAGProto": {
        1: "required string name",
        2: "required float mean",
        3: "required float stddev",
        4: "optional caffe2.TwoNumberStatsProto execution_time",
        5: "repeated caffe2.BlobProfile output_profile",
        7: "repeated string extra_info",
    },
    "ProfDAGProtos": {
        1: "repeated caffe2.ProfDAGProto stats",
        2: "optional string net_name",
        3: "repeated caffe2.OpProfile ops_stats",
    },
    "OpProfile": {
        1: "optional string idx",
        2: "optional string net_name",
        3: "optional string type",
        4: "optional float exec_time_secs",
    },
}

define(globals(), "caffe2", _MESSAGES)
