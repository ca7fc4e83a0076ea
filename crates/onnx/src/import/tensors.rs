//! ONNX's tensors and declared types.

use demitasse_proto::onnx::{Dimension, SparseTensorProto, TensorProto, TypeProto, ValueInfoProto, data_location};
use demitasse_runtime::{Container, Error, Fact, Result, data_type, ensure, fail};
use demitasse_tensor::{DType, Dim, Tensor, element_count};

use super::small_integers::SmallInteger;

/// Reads a tensor of a type and shape from the file of that name beside the model, starting at an offset.
pub type ExternalData<'a> = dyn Fn(&str, u64, DType, &[usize]) -> Result<Tensor> + 'a;

/// ONNX's element types that have no [`DType`], by their numbers.
const OTHER_TYPES: [(i64, &str); 12] = [
    (14, "complex64"),
    (15, "complex128"),
    (17, "float8e4m3fn"),
    (18, "float8e4m3fnuz"),
    (19, "float8e5m2"),
    (20, "float8e5m2fnuz"),
    (21, "uint4"),
    (22, "int4"),
    (23, "float4e2m1"),
    (24, "float8e8m0"),
    (25, "uint2"),
    (26, "int2"),
];

pub(super) fn element_type(code: i64) -> Result<DType> {
    i32::try_from(code).ok().and_then(data_type::from_onnx).ok_or_else(|| {
        let name = OTHER_TYPES.iter().find(|row| row.0 == code).map_or(code.to_string(), |row| row.1.into());
        Error::unsupported(format!("ONNX's element type {name} is not supported"))
    })
}

fn dtype(code: Option<i32>) -> Result<DType> {
    let code = code.unwrap_or(0).into();
    SmallInteger::of(code).map_or_else(|| element_type(code), |small| Ok(small.dtype()))
}

fn shape(dims: &[i64]) -> Result<Vec<usize>> {
    let sizes = dims.iter().map(|&size| usize::try_from(size)).collect::<Result<_, _>>();
    sizes.map_err(|_| Error::new(format!("the shape {dims:?} is negative")))
}

pub(super) fn declared(value: &ValueInfoProto) -> Result<Fact> {
    declared_type(value.r#type.as_ref().ok_or_else(|| Error::new("it has no type"))?)
}

pub(super) fn declared_type(kind: &TypeProto) -> Result<Fact> {
    if let Some(element) = kind.sequence_type.as_ref().and_then(|sequence| sequence.elem_type.as_ref())
        && element.tensor_type.is_some()
    {
        return Ok(Container::Sequence(declared_type(element)?).into());
    }
    if let Some(content) = kind.optional_type.as_ref().and_then(|optional| optional.elem_type.as_ref()) {
        return Ok(Container::Optional(declared_type(content)?).into());
    }
    let Some(tensor) = &kind.tensor_type else {
        return Err(Error::unsupported("it is not a tensor, a sequence of tensors or an optional"));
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
    let shape = shape(&proto.dims)?;
    let count = element_count(dtype, &shape)?;
    if let Some(small) = SmallInteger::of(proto.data_type.unwrap_or(0).into()) {
        let dims = vec![count.div_ceil(8 / small.bits) as i64];
        let bytes = read(TensorProto { data_type: Some(data_type::to_onnx(DType::U8)), dims, ..proto }, external)?;
        return small.widen(bytes.as_slice()?, &shape);
    }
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

/// A sparse tensor as a dense one. Its indices are flat positions, or a row of coordinates for each value.
pub(super) fn read_sparse(proto: SparseTensorProto, external: &ExternalData<'_>) -> Result<Tensor> {
    let shape = shape(&proto.dims)?;
    let values = read(proto.values.unwrap_or_default(), external)?;
    let mut dense = Tensor::zeros(values.dtype(), &shape)?;
    if values.is_empty() {
        return Ok(dense);
    }
    let indices = read(proto.indices.unwrap_or_default(), external)?;
    let sizes = match *indices.shape() {
        [count] if count == values.len() => vec![dense.len()],
        [count, rank] if count == values.len() && rank == shape.len() && rank > 0 => shape.clone(),
        _ => fail!("its indices are {indices}, which does not fit {} values in {shape:?}", values.len()),
    };
    let width = values.dtype().size();
    let bytes = dense.as_mut_bytes()?;
    for (coordinates, value) in indices.as_slice::<i64>()?.chunks(sizes.len()).zip(values.as_bytes()?.chunks(width)) {
        let mut position = 0;
        for (&coordinate, &size) in coordinates.iter().zip(&sizes) {
            ensure!((0..size as i64).contains(&coordinate), "its index {coordinates:?} lies outside {sizes:?}");
            position = position * size + coordinate as usize;
        }
        bytes[position * width..][..width].copy_from_slice(value);
    }
    Ok(dense)
}
