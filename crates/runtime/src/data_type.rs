//! The numbers by which Caffe2 and ONNX name element types.

use demitasse_tensor::DType;

/// A type with its name and number in Caffe2's `TensorProto.DataType`, and its number in ONNX's.
type Row = (DType, Option<(&'static str, i32)>, i32);

const TYPES: [Row; 14] = [
    (DType::F32, Some(("FLOAT", 1)), 1),
    (DType::I32, Some(("INT32", 2)), 6),
    (DType::String, Some(("STRING", 4)), 8),
    (DType::Bool, Some(("BOOL", 5)), 9),
    (DType::U8, Some(("UINT8", 6)), 2),
    (DType::I8, Some(("INT8", 7)), 3),
    (DType::U16, Some(("UINT16", 8)), 4),
    (DType::I16, Some(("INT16", 9)), 5),
    (DType::I64, Some(("INT64", 10)), 7),
    (DType::F16, Some(("FLOAT16", 12)), 10),
    (DType::F64, Some(("DOUBLE", 13)), 11),
    (DType::U32, None, 12),
    (DType::U64, None, 13),
    (DType::BF16, None, 16),
];

/// Caffe2's old name for `UINT8`.
const BYTE: i32 = 3;

/// The type with this number in Caffe2.
pub fn from_caffe2(code: i32) -> Option<DType> {
    if code == BYTE {
        return Some(DType::U8);
    }
    TYPES.iter().find(|row| row.1.is_some_and(|(_, number)| number == code)).map(|row| row.0)
}

/// The type with this name in Caffe2, in upper or lower case.
pub fn from_caffe2_name(name: &str) -> Option<DType> {
    TYPES.iter().find(|row| row.1.is_some_and(|(known, _)| known.eq_ignore_ascii_case(name))).map(|row| row.0)
}

/// Caffe2's number for a type, if it has one.
pub fn to_caffe2(dtype: DType) -> Option<i32> {
    Some(TYPES.iter().find(|row| row.0 == dtype)?.1?.1)
}

/// The type with this number in ONNX.
pub fn from_onnx(code: i32) -> Option<DType> {
    TYPES.iter().find(|row| row.2 == code).map(|row| row.0)
}

/// ONNX's number for a type.
pub fn to_onnx(dtype: DType) -> i32 {
    TYPES.iter().find(|row| row.0 == dtype).map_or(0, |row| row.2)
}
