//! Caffe2's messages.

use crate::schema::{EnumSchema, MessageSchema};

enums! {
    /// Values of [`DeviceOption::device_type`](crate::DeviceOption::device_type).
    device_type = "DeviceTypeProto" {
        PROTO_CPU = 0, PROTO_CUDA = 1, PROTO_MKLDNN = 2, PROTO_OPENGL = 3, PROTO_OPENCL = 4, PROTO_IDEEP = 5,
        PROTO_HIP = 6, PROTO_FPGA = 7, PROTO_ORT = 8, PROTO_XLA = 9, PROTO_MLC = 10,
        PROTO_COMPILE_TIME_MAX_DEVICE_TYPES = 11,
    }
    /// Element types of tensors.
    data_type = "TensorProto.DataType" {
        UNDEFINED = 0, FLOAT = 1, INT32 = 2, BYTE = 3, STRING = 4, BOOL = 5, UINT8 = 6, INT8 = 7, UINT16 = 8,
        INT16 = 9, INT64 = 10, FLOAT16 = 12, DOUBLE = 13, ZERO_COLLISION_HASH = 14, REBATCHING_BUFFER = 15,
    }
    /// Values of [`TensorProto::data_format`](crate::TensorProto::data_format).
    serialization_format = "TensorProto.SerializationFormat" { FMT_PROTOBUF = 0, FMT_BFLOAT16 = 1 }
    /// Values of [`TensorProto::storage_type`](crate::TensorProto::storage_type).
    storage_type = "TensorProto.StorageType" { TYPED = 1, RAW = 2, EXTERNAL = 3, NO_CONTENT = 4 }
    /// Values of [`ExternalDataProto::source_type`](crate::ExternalDataProto::source_type).
    source_type = "ExternalDataProto.SourceType" { INLINE_CONTAINER = 0, SIMPLE_FILE = 1 }
    /// What a dimension of a [`TensorBoundShape`](crate::TensorBoundShape) depends on.
    dim_type = "TensorBoundShape.DimType" {
        UNKNOWN = 0, CONSTANT = 1, BATCH = 2, BATCH_OF_FEATURE_MAX = 3, BATCH_OF_FEATURE_MAX_DEFAULT = 4,
        FEATURE_MAX = 5, FEATURE_MAX_DEFAULT = 6,
    }
    /// How floats are to be saved.
    float_format = "BlobSerializationOptions.FloatFormat" { FLOAT_DEFAULT = 0, FLOAT_PROTOBUF = 1, FLOAT_BFLOAT16 = 2 }
}

messages! {
    /// A saved tensor, or one chunk of it.
    TensorProto {
        1 dims: Vec<i64>,
        2 data_type: Option<i32> [one_of(data_type::SCHEMA), default("FLOAT")],
        3 float_data: Vec<f32> [packed()],
        /// Also holds the narrower integers, bools and the bits of float16.
        4 int32_data: Vec<i32> [packed()],
        5 byte_data: Option<Vec<u8>>,
        6 string_data: Vec<Vec<u8>>,
        7 name: Option<String>,
        8 device_detail: Option<DeviceOption>,
        9 double_data: Vec<f64> [packed()],
        10 int64_data: Vec<i64> [packed()],
        11 segment: Option<Segment>,
        /// The last editions of Caffe2 have neither this nor `external_data`.
        12 storage_type: Option<i32> [one_of(storage_type::SCHEMA), default("TYPED")],
        13 raw_data: Option<Vec<u8>>,
        14 external_data: Option<Box<ExternalDataProto>>,
        15 data_format: Option<u32> [default("0")],
    }
    /// Where a tensor's elements lie, if not in its message.
    ExternalDataProto {
        1 source_type: Option<i32> [one_of(source_type::SCHEMA), default("INLINE_CONTAINER")],
        2 record_id: Option<String>,
        3 offset: Option<i64> [default("0")],
        4 strides: Vec<i64>,
        5 record_size: Option<u64>,
    }
    /// The elements that one chunk covers.
    Segment in TensorProto {
        1 begin: Option<i64> [required()],
        2 end: Option<i64> [required()],
    }
    /// A saved tensor of quantised values.
    QTensorProto {
        1 dims: Vec<i64>,
        2 precision: Option<i32> [required()],
        3 scale: Option<f64> [required()],
        4 bias: Option<f64> [required()],
        5 is_signed: Option<bool> [required()],
        6 data: Vec<i32> [packed()],
        7 name: Option<String>,
        8 data_type: Option<i32> [one_of(data_type::SCHEMA), default("INT32")],
        9 scales: Vec<f64>,
        10 biases: Vec<f64>,
        11 axis: Option<i32>,
        12 is_multiparam: Option<bool> [default("false")],
    }
    /// One record of a training database.
    TensorProtos {
        1 protos: Vec<TensorProto>,
    }
    /// What shape inference found out about a blob.
    TensorShape {
        1 dims: Vec<i64>,
        2 data_type: Option<i32> [one_of(data_type::SCHEMA), default("FLOAT")],
        3 unknown_dims: Vec<i32>,
        4 unknown_shape: Option<bool> [default("false")],
        5 name: Option<String>,
    }
    TensorShapes {
        1 shapes: Vec<TensorShape>,
    }
    /// The largest shape that a blob can take.
    TensorBoundShape {
        1 shape: Option<TensorShape>,
        2 dim_type: Vec<i32> [one_of(dim_type::SCHEMA)],
        3 name: Option<String>,
        4 shape_is_final: Option<bool>,
    }
    TensorBoundShapes {
        1 shapes: Vec<TensorBoundShape>,
        2 max_batch_size: Option<i64>,
        3 max_feature_len: Option<i64>,
    }
    /// Settings for compiling a net ahead of time.
    AOTConfig {
        1 max_batch_size: Option<i64> [required()],
        2 max_seq_size: Option<i64> [required()],
        3 in_batch_broadcast: Option<bool> [required()],
        4 onnxifi_blacklist_ops: Option<String>,
        5 onnxifi_min_ops: Option<i32>,
    }
    /// A named setting of an operator or a net. One of the value fields is set.
    Argument {
        1 name: Option<String>,
        2 f: Option<f32>,
        3 i: Option<i64>,
        4 s: Option<Vec<u8>>,
        5 floats: Vec<f32>,
        6 ints: Vec<i64>,
        7 strings: Vec<Vec<u8>>,
        8 n: Option<Box<NetDef>>,
        9 nets: Vec<NetDef>,
        10 t: Option<TensorProto>,
        11 tensors: Vec<TensorProto>,
        12 qtensors: Vec<QTensorProto>,
    }
    /// Where an operator runs.
    DeviceOption {
        /// One of [`device_type`].
        1 device_type: Option<i32> [default("0")],
        /// Later editions of Caffe2 call this `device_id`.
        2 cuda_gpu_id: Option<i32> [alias("device_id")],
        3 random_seed: Option<u32>,
        4 node_name: Option<String>,
        5 numa_node_id: Option<i32>,
        6 extra_info: Vec<String>,
        /// Only the editions of 2018 have this.
        7 hip_gpu_id: Option<i32>,
    }
    /// One step of a net.
    OperatorDef {
        1 input: Vec<String>,
        2 output: Vec<String>,
        3 name: Option<String>,
        4 r#type: Option<String>,
        5 arg: Vec<Argument>,
        6 device_option: Option<DeviceOption>,
        7 engine: Option<String>,
        8 control_input: Vec<String>,
        9 is_gradient_op: Option<bool> [default("false")],
        10 debug_info: Option<String>,
        11 domain: Option<String>,
        12 op_version: Option<i64>,
    }
    MapFieldEntry {
        1 key: Option<String> [required()],
        2 val: Option<String> [required()],
    }
    BackendOptions {
        1 backend_name: Option<String> [required()],
        2 option: Vec<MapFieldEntry>,
    }
    /// The devices that a part of a net was assigned to.
    PartitionInfo {
        1 name: Option<String> [required()],
        2 device_id: Vec<i32>,
        3 extra_info: Option<String>,
        4 backend_options: Vec<BackendOptions>,
    }
    /// Operators, in the order in which they run.
    NetDef {
        1 name: Option<String>,
        2 op: Vec<OperatorDef>,
        3 r#type: Option<String>,
        4 num_workers: Option<i32>,
        5 device_option: Option<DeviceOption>,
        6 arg: Vec<Argument>,
        7 external_input: Vec<String>,
        8 external_output: Vec<String>,
        9 partition_info: Vec<PartitionInfo>,
    }
    /// A loop over nets, or over further steps.
    ExecutionStep {
        1 name: Option<String>,
        2 substep: Vec<ExecutionStep>,
        3 network: Vec<String>,
        4 num_iter: Option<i64>,
        5 criteria_network: Option<String>,
        6 concurrent_substeps: Option<bool>,
        7 report_net: Option<String>,
        8 report_interval: Option<i32>,
        9 should_stop_blob: Option<String>,
        10 only_once: Option<bool>,
        11 run_every_ms: Option<i64>,
        12 create_workspace: Option<bool>,
        13 num_concurrent_instances: Option<i32>,
    }
    /// Nets, and the steps that run them.
    PlanDef {
        1 name: Option<String>,
        2 network: Vec<NetDef>,
        3 execution_step: Vec<ExecutionStep>,
    }
    /// A saved blob of any type.
    BlobProto {
        1 name: Option<String>,
        2 r#type: Option<String>,
        3 tensor: Option<TensorProto>,
        4 content: Option<Vec<u8>>,
        5 qtensor: Option<QTensorProto>,
        6 content_num_chunks: Option<i32>,
        7 content_chunk_id: Option<i32>,
    }
    /// A saved position in a database.
    DBReaderProto {
        1 name: Option<String>,
        2 source: Option<String>,
        3 db_type: Option<String>,
        4 key: Option<String>,
        /// This and the rest are Demitasse's own, so that a resumed run reads on from where it stopped.
        1000 position: Option<i64>,
        1001 num_shards: Option<i64>,
        1002 shard_id: Option<i64>,
    }
    /// One record of a database that was made for Caffe.
    CaffeDatum {
        1 channels: Option<i32>,
        2 height: Option<i32>,
        3 width: Option<i32>,
        4 data: Option<Vec<u8>>,
        5 label: Option<i32>,
        6 float_data: Vec<f32>,
        7 encoded: Option<bool> [default("false")],
    }
    /// How to save the blobs whose names match.
    BlobSerializationOptions {
        1 blob_name_regex: Option<String>,
        2 chunk_size: Option<i64>,
        3 float_format: Option<i32> [one_of(float_format::SCHEMA)],
    }
    SerializationOptions {
        1 options: Vec<BlobSerializationOptions>,
    }
}

pub(crate) const ENUMS: &[&EnumSchema] = &[
    device_type::SCHEMA,
    data_type::SCHEMA,
    serialization_format::SCHEMA,
    storage_type::SCHEMA,
    source_type::SCHEMA,
    dim_type::SCHEMA,
    float_format::SCHEMA,
];

pub(crate) const MESSAGES: &[&MessageSchema] = &[
    TensorProto::SCHEMA,
    ExternalDataProto::SCHEMA,
    Segment::SCHEMA,
    QTensorProto::SCHEMA,
    TensorProtos::SCHEMA,
    TensorShape::SCHEMA,
    TensorShapes::SCHEMA,
    TensorBoundShape::SCHEMA,
    TensorBoundShapes::SCHEMA,
    AOTConfig::SCHEMA,
    Argument::SCHEMA,
    DeviceOption::SCHEMA,
    OperatorDef::SCHEMA,
    MapFieldEntry::SCHEMA,
    BackendOptions::SCHEMA,
    PartitionInfo::SCHEMA,
    NetDef::SCHEMA,
    ExecutionStep::SCHEMA,
    PlanDef::SCHEMA,
    BlobProto::SCHEMA,
    DBReaderProto::SCHEMA,
    CaffeDatum::SCHEMA,
    BlobSerializationOptions::SCHEMA,
    SerializationOptions::SCHEMA,
];
