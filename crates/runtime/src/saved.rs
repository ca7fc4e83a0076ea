//! Tensors and blobs as Caffe2 saves them.

use demitasse_proto::{BlobProto, Segment, TensorProto, serialization_format};
use demitasse_tensor::{ByteString, DType, Element, Shape, Tensor, element_count};

use crate::{Error, Object, Result, Value, data_type, ensure, fail};

const TENSOR: &str = "Tensor";
const STRING: &str = "std::string";

/// A blob that is one string, and no tensor of strings. Serialized nets and settings are passed in this way.
pub struct PlainString(pub ByteString);

impl Object for PlainString {
    fn description(&self) -> &'static str {
        "a string"
    }
}

/// A tensor as a message.
pub fn tensor_to_proto(tensor: &Tensor) -> Result<TensorProto> {
    let code = data_type::to_caffe2(tensor.dtype());
    let code = code.ok_or_else(|| Error::unsupported(format!("Caffe2's files cannot hold {}", tensor.dtype())))?;
    let dims = tensor.shape().iter().map(|&size| size as i64).collect();
    let mut proto = TensorProto { dims, data_type: Some(code), ..TensorProto::default() };
    match tensor.dtype() {
        DType::F32 => proto.float_data = tensor.to_vec()?,
        DType::F64 => proto.double_data = tensor.to_vec()?,
        DType::I64 => proto.int64_data = tensor.to_vec()?,
        DType::String => proto.string_data = tensor.to_vec()?,
        DType::F16 => proto.int32_data = tensor.contiguous()?.bits::<u16>()?.iter().map(|&bits| bits.into()).collect(),
        _ => proto.int32_data = tensor.cast(DType::I32)?.to_vec()?,
    }
    Ok(proto)
}

/// The tensor that a message holds. It must be whole, and not one chunk of several.
pub fn tensor_from_proto(proto: &TensorProto) -> Result<Tensor> {
    let code = proto.data_type.unwrap_or(demitasse_proto::data_type::FLOAT);
    let dtype = data_type::from_caffe2(code);
    let dtype = dtype.ok_or_else(|| Error::unsupported(format!("tensors of the data type {code} cannot be read")))?;
    let Ok(shape) = proto.dims.iter().map(|&size| usize::try_from(size)).collect::<Result<Shape, _>>() else {
        fail!("the tensor's shape {:?} has a negative size", proto.dims);
    };
    let len = element_count(dtype, &shape)?;
    if let Some(Segment { begin, end, .. }) = proto.segment {
        let (begin, end) = (begin.unwrap_or(0), end.unwrap_or(0));
        ensure!((begin, end) == (0, len as i64), "the message holds only the elements {begin} to {end} of {len}");
    }
    let is_bfloat16 = proto.data_format == Some(serialization_format::FMT_BFLOAT16.unsigned_abs());
    let bytes = proto.raw_data.as_ref().or(proto.byte_data.as_ref());
    match (dtype, bytes) {
        (DType::String, _) => from_values(&shape, &proto.string_data),
        (_, Some(bytes)) => {
            let stored = if is_bfloat16 { DType::BF16 } else { dtype };
            let wanted = len * stored.size();
            ensure!(bytes.len() == wanted, "there are {} bytes, but {stored} {shape:?} needs {wanted}", bytes.len());
            let mut tensor = Tensor::zeros(stored, &shape)?;
            tensor.as_mut_bytes()?.copy_from_slice(bytes);
            Ok(tensor.cast(dtype)?)
        }
        (DType::F32, _) => from_values(&shape, &proto.float_data),
        (DType::F64, _) => from_values(&shape, &proto.double_data),
        (DType::I64, _) => from_values(&shape, &proto.int64_data),
        (DType::F16, _) => {
            let bits = proto.int32_data.iter().map(|&bits| demitasse_tensor::f16::from_bits(bits as u16));
            from_values(&shape, &bits.collect::<Vec<_>>())
        }
        _ => Ok(from_values(&shape, &proto.int32_data)?.cast(dtype)?),
    }
}

fn from_values<T: Element>(shape: &[usize], values: &[T]) -> Result<Tensor> {
    Ok(Tensor::from_slice(shape, values)?)
}

/// A blob's value as a message.
pub fn value_to_proto(name: &str, value: &Value) -> Result<BlobProto> {
    let named = |kind: &str| BlobProto { name: Some(name.into()), r#type: Some(kind.into()), ..BlobProto::default() };
    if let Some(string) = value.as_object::<PlainString>() {
        return Ok(BlobProto { content: Some(string.0.clone()), ..named(STRING) });
    }
    let tensor = value.tensor(name)?;
    let segment = Segment { begin: Some(0), end: Some(tensor.len() as i64), ..Segment::default() };
    let tensor = TensorProto { name: Some(name.into()), segment: Some(segment), ..tensor_to_proto(tensor)? };
    Ok(BlobProto { tensor: Some(tensor), ..named(TENSOR) })
}

/// The value that a message holds.
pub fn value_from_proto(proto: BlobProto) -> Result<Value> {
    match (proto.r#type.as_deref().unwrap_or_default(), proto.tensor) {
        (TENSOR, Some(tensor)) => Ok(tensor_from_proto(&tensor)?.into()),
        (STRING, _) => Ok(Value::Object(std::sync::Arc::new(PlainString(proto.content.unwrap_or_default())))),
        (other, _) => {
            Err(Error::unsupported(format!("the blob is a {other:?}, but only tensors and strings are read")))
        }
    }
}
