//! ONNX's tensors and declared types.

use demitasse_proto::onnx::{Dimension, TensorProto, ValueInfoProto, data_location};
use demitasse_runtime::{Error, Fact, Result, data_type, ensure, fail};
use demitasse_tensor::{DType, Dim, Tensor, element_count};

/// Reads a tensor of a type and shape from the file of that name beside the model, starting at an offset.
pub type ExternalData<'a> = dyn Fn(&str, u64, DType, &[usize]) -> Result<Tensor> + 'a;

pub(super) fn no_type(code: impl std::fmt::Display) -> Error {
    Error::unsupported(format!("ONNX's element type {code} is not supported"))
}

fn dtype(code: Option<i32>) -> Result<DType> {
    code.and_then(data_type::from_onnx).ok_or_else(|| no_type(code.unwrap_or(0)))
}

pub(super) fn declared(value: &ValueInfoProto) -> Result<Fact> {
    let Some(tensor) = value.r#type.as_ref().and_then(|kind| kind.tensor_type.as_ref()) else {
        return Err(Error::unsupported("it is not a tensor"));
    };
    let size = |dim: &Dimension| match (dim.dim_value.and_then(|size| u32::try_from(size).ok()), &dim.dim_param) {
        (Some(size), _) => Dim::from(size as usize),
        (None, Some(name)) if !name.is_empty() && name != "?" => Dim::symbol(name),
        _ => Dim::UNKNOWN,
    };
    let dims = tensor.shape.as_ref().map(|shape| shape.dim.iter().map(size).collect());
    Ok(Fact { dtype: Some(dtype(tensor.elem_type)?), dims, ..Fact::default() })
}

pub(super) fn read(proto: TensorProto, external: &ExternalData<'_>) -> Result<Tensor> {
    let dtype = dtype(proto.data_type)?;
    let shape = proto.dims.iter().map(|&size| usize::try_from(size));
    let Ok(shape) = shape.collect::<Result<Vec<_>, _>>() else { fail!("the shape {:?} is negative", proto.dims) };
    let count = element_count(dtype, &shape)?;
    if proto.data_location == Some(data_location::EXTERNAL) {
        let entry = |key| proto.external_data.iter().find(|entry| entry.key.as_deref() == Some(key))?.value.as_deref();
        let (Some(location), Ok(offset)) = (entry("location"), entry("offset").unwrap_or("0").parse()) else {
            fail!("it is stored outside the model, but its place is not given")
        };
        let length = entry("length");
        let wanted = (count * dtype.size()).to_string();
        ensure!(length.is_none_or(|length| length == wanted), "it has {length:?} bytes, but its shape needs {wanted}");
        return external(location, offset, dtype, &shape);
    }
    let from_bytes = |bytes: &[u8]| {
        let wanted = count * dtype.size();
        ensure!(bytes.len() == wanted, "it has {} bytes, but {dtype} {shape:?} needs {wanted}", bytes.len());
        let mut tensor = Tensor::zeros(dtype, &shape)?;
        tensor.as_mut_bytes()?.copy_from_slice(bytes);
        Ok(tensor)
    };
    Ok(match (dtype, &proto.raw_data) {
        (DType::String, _) => Tensor::from_slice(&shape, &proto.string_data)?,
        (_, Some(bytes)) => from_bytes(bytes)?,
        (DType::F32, _) => Tensor::from_slice(&shape, &proto.float_data)?,
        (DType::F64, _) => Tensor::from_slice(&shape, &proto.double_data)?,
        (DType::I64, _) => Tensor::from_slice(&shape, &proto.int64_data)?,
        (DType::U32 | DType::U64, _) => Tensor::from_slice(&shape, &proto.uint64_data)?.cast(dtype)?,
        (DType::F16 | DType::BF16, _) => from_bytes(Tensor::vector(&proto.int32_data).cast(DType::U16)?.as_bytes()?)?,
        _ => Tensor::from_slice(&shape, &proto.int32_data)?.cast(dtype)?,
    })
}
