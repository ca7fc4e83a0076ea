//! The ONNX messages that the import and the export need. Of the fields in a `oneof`, set only one.

enums! {
    /// Element types of tensors.
    data_type = "TensorProto.DataType" {
        UNDEFINED = 0, FLOAT = 1, UINT8 = 2, INT8 = 3, UINT16 = 4, INT16 = 5, INT32 = 6, INT64 = 7, STRING = 8,
        BOOL = 9, FLOAT16 = 10, DOUBLE = 11, UINT32 = 12, UINT64 = 13, COMPLEX64 = 14, COMPLEX128 = 15, BFLOAT16 = 16,
    }
    /// Which field of an [`AttributeProto`](super::AttributeProto) holds its value.
    attribute_type = "AttributeProto.AttributeType" {
        UNDEFINED = 0, FLOAT = 1, INT = 2, STRING = 3, TENSOR = 4, GRAPH = 5, FLOATS = 6, INTS = 7, STRINGS = 8,
        TENSORS = 9, GRAPHS = 10, SPARSE_TENSOR = 11, TYPE_PROTO = 13,
    }
    /// Whether a tensor's data is in the model's file or beside it.
    data_location = "TensorProto.DataLocation" { DEFAULT = 0, EXTERNAL = 1 }
}

messages! {
    /// A whole `.onnx` file.
    ModelProto {
        1 ir_version: Option<i64>,
        2 producer_name: Option<String>,
        3 producer_version: Option<String>,
        4 domain: Option<String>,
        5 model_version: Option<i64>,
        6 doc_string: Option<String>,
        7 graph: Option<GraphProto>,
        8 opset_import: Vec<OperatorSetIdProto>,
        14 metadata_props: Vec<StringStringEntryProto>,
        25 functions: Vec<FunctionProto>,
    }
    FunctionProto {
        1 name: Option<String>,
        4 input: Vec<String>,
        5 output: Vec<String>,
        6 attribute: Vec<String>,
        7 node: Vec<NodeProto>,
        9 opset_import: Vec<OperatorSetIdProto>,
        10 domain: Option<String>,
        /// The attributes that have defaults.
        11 attribute_proto: Vec<AttributeProto>,
        13 overload: Option<String>,
    }
    GraphProto {
        1 node: Vec<NodeProto>,
        2 name: Option<String>,
        5 initializer: Vec<TensorProto>,
        10 doc_string: Option<String>,
        11 input: Vec<ValueInfoProto>,
        12 output: Vec<ValueInfoProto>,
        13 value_info: Vec<ValueInfoProto>,
        15 sparse_initializer: Vec<SparseTensorProto>,
    }
    NodeProto {
        1 input: Vec<String>,
        2 output: Vec<String>,
        3 name: Option<String>,
        4 op_type: Option<String>,
        5 attribute: Vec<AttributeProto>,
        6 doc_string: Option<String>,
        7 domain: Option<String>,
        8 overload: Option<String>,
    }
    AttributeProto {
        1 name: Option<String>,
        2 f: Option<f32>,
        3 i: Option<i64>,
        4 s: Option<Vec<u8>>,
        5 t: Option<TensorProto>,
        6 g: Option<GraphProto>,
        7 floats: Vec<f32>,
        8 ints: Vec<i64>,
        9 strings: Vec<Vec<u8>>,
        10 tensors: Vec<TensorProto>,
        11 graphs: Vec<GraphProto>,
        13 doc_string: Option<String>,
        14 tp: Option<TypeProto>,
        20 r#type: Option<i32> [one_of(attribute_type::SCHEMA)],
        /// Inside a function, the attribute of the call that gives this one its value.
        21 ref_attr_name: Option<String>,
        22 sparse_tensor: Option<SparseTensorProto>,
    }
    TensorProto {
        1 dims: Vec<i64>,
        /// One of [`data_type`].
        2 data_type: Option<i32>,
        4 float_data: Vec<f32> [packed()],
        5 int32_data: Vec<i32> [packed()],
        6 string_data: Vec<Vec<u8>>,
        7 int64_data: Vec<i64> [packed()],
        8 name: Option<String>,
        /// The elements, little-endian.
        9 raw_data: Option<Vec<u8>>,
        10 double_data: Vec<f64> [packed()],
        11 uint64_data: Vec<u64> [packed()],
        12 doc_string: Option<String>,
        13 external_data: Vec<StringStringEntryProto>,
        14 data_location: Option<i32> [one_of(data_location::SCHEMA)],
    }
    SparseTensorProto {
        1 values: Option<TensorProto>,
        2 indices: Option<TensorProto>,
        3 dims: Vec<i64>,
    }
    ValueInfoProto {
        1 name: Option<String>,
        2 r#type: Option<TypeProto>,
        3 doc_string: Option<String>,
    }
    TypeProto {
        1 tensor_type: Option<TypeTensor>,
        4 sequence_type: Option<Box<TypeContainer>>,
        6 denotation: Option<String>,
        9 optional_type: Option<Box<TypeContainer>>,
    }
    /// ONNX's `TypeProto.Sequence` and `TypeProto.Optional`.
    TypeContainer {
        1 elem_type: Option<TypeProto>,
    }
    /// ONNX's `TypeProto.Tensor`.
    TypeTensor {
        /// One of [`data_type`].
        1 elem_type: Option<i32>,
        2 shape: Option<TensorShapeProto>,
    }
    TensorShapeProto {
        1 dim: Vec<Dimension>,
    }
    /// A number, a symbol, or (with neither set) unknown.
    Dimension in TensorShapeProto {
        1 dim_value: Option<i64>,
        2 dim_param: Option<String>,
        3 denotation: Option<String>,
    }
    OperatorSetIdProto {
        1 domain: Option<String>,
        2 version: Option<i64>,
    }
    StringStringEntryProto {
        1 key: Option<String>,
        2 value: Option<String>,
    }
}
