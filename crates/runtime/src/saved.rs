//! Tensors and blobs as Caffe2 saves them.

use std::ops::Range;
use std::sync::Arc;

use demitasse_proto::{BlobProto, QTensorProto, Segment, TensorProto, serialization_format, storage_type};
use demitasse_tensor::{ByteString, DType, Device, Element, Shape, Tensor, by_size, element_count};

use crate::{Error, Object, Quantization, Quantized, Registry, Result, Value, data_type, ensure};

const TENSOR: &str = "Tensor";
const STRING: &str = "std::string";
const QUANTIZED: &str = "Int8TensorCPU";

/// Rebuilds an object from the message that [`Object::save`] returned.
pub type Restorer = fn(&BlobProto) -> Result<Arc<dyn Object>>;

/// A single string in a blob, as opposed to a tensor of strings. Serialized nets and settings are passed in this way.
pub struct PlainString(pub ByteString);

impl Object for PlainString {
    fn description(&self) -> &'static str {
        "a string"
    }

    fn save(&self) -> Result<BlobProto> {
        Ok(BlobProto { content: Some(self.0.clone()), ..blob_proto(STRING) })
    }
}

fn signed(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&size| size as i64).collect()
}

fn shape_of(proto: &TensorProto) -> Result<Shape> {
    let shape = proto.dims.iter().map(|&size| usize::try_from(size)).collect::<Result<_, _>>();
    shape.map_err(|_| Error::new(format!("the tensor's shape {:?} has a negative size", proto.dims)))
}

/// Serialises a tensor.
pub fn tensor_to_proto(tensor: &Tensor) -> Result<TensorProto> {
    let tensor = &tensor.to(Device::Cpu)?;
    let code = data_type::to_caffe2(tensor.dtype());
    let code = code.ok_or_else(|| Error::unsupported(format!("Caffe2's files cannot hold {}", tensor.dtype())))?;
    let mut proto = TensorProto { dims: signed(tensor.shape()), data_type: Some(code), ..TensorProto::default() };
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
    if proto.storage_type == Some(storage_type::EXTERNAL) {
        return Err(Error::unsupported("a tensor whose elements lie outside its message cannot be read"));
    }
    let shape = shape_of(proto)?;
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

/// An empty message whose `type` is `kind`.
pub fn blob_proto(kind: &str) -> BlobProto {
    BlobProto { r#type: Some(kind.into()), ..BlobProto::default() }
}

/// Serialises a range of a tensor's elements, with the whole shape. `as_bfloat16` rounds float32 to bfloat16.
pub fn chunk_to_proto(name: &str, tensor: &Tensor, elements: Range<usize>, as_bfloat16: bool) -> Result<BlobProto> {
    let values = tensor.reshaped(&[tensor.len()])?.narrow(0, elements.start, elements.len())?.to(Device::Cpu)?;
    let data = if as_bfloat16 && tensor.dtype() == DType::F32 {
        TensorProto {
            data_type: data_type::to_caffe2(DType::F32),
            data_format: Some(serialization_format::FMT_BFLOAT16.unsigned_abs()),
            raw_data: Some(values.cast(DType::BF16)?.as_bytes()?.into()),
            ..TensorProto::default()
        }
    } else {
        tensor_to_proto(&values)?
    };
    let segment = Segment { begin: Some(elements.start as i64), end: Some(elements.end as i64), ..Segment::default() };
    let tensor = TensorProto { name: Some(name.into()), dims: signed(tensor.shape()), segment: Some(segment), ..data };
    Ok(BlobProto { name: Some(name.into()), tensor: Some(tensor), ..blob_proto(TENSOR) })
}

/// Serialises a blob's value as one message.
pub fn value_to_proto(name: &str, value: &Value) -> Result<BlobProto> {
    let proto = match value {
        Value::Object(object) => object.save().map_err(|error| error.within(format_args!("{name:?}")))?,
        Value::Quantized(Quantized { integers, quantization }) => {
            let qtensor = QTensorProto {
                name: Some(name.into()),
                dims: signed(integers.shape()),
                precision: Some(8),
                scale: Some(quantization.scale.into()),
                bias: Some(quantization.zero_point.into()),
                is_signed: Some(false),
                data: integers.cast(DType::I32)?.to_vec()?,
                data_type: data_type::to_caffe2(integers.dtype()),
                ..QTensorProto::default()
            };
            BlobProto { qtensor: Some(qtensor), ..blob_proto(QUANTIZED) }
        }
        _ => value.tensor(name).and_then(|tensor| chunk_to_proto(name, tensor, 0..tensor.len(), false))?,
    };
    Ok(BlobProto { name: Some(name.into()), ..proto })
}

/// The value that one message holds. `registry` has the restorers of objects.
pub fn value_from_proto(registry: &Registry, proto: BlobProto) -> Result<Value> {
    match (proto.r#type.as_deref().unwrap_or_default(), &proto.tensor, &proto.qtensor) {
        (TENSOR, Some(tensor), _) => Ok(tensor_from_proto(tensor)?.into()),
        (STRING, ..) => Ok(Value::Object(Arc::new(PlainString(proto.content.unwrap_or_default())))),
        (QUANTIZED, _, Some(QTensorProto { dims, data, data_type, scale: Some(scale), bias: Some(bias), .. })) => {
            let data_type = data_type.or(data_type::to_caffe2(DType::I32));
            let integers =
                TensorProto { dims: dims.clone(), int32_data: data.clone(), data_type, ..Default::default() };
            let quantization = Quantization { scale: *scale as f32, zero_point: *bias as i32 };
            Ok(Value::new(tensor_from_proto(&integers)?, Some(quantization)))
        }
        (kind, ..) => match registry.restorer(kind) {
            Some(restore) => Ok(Value::Object(restore(&proto)?)),
            None => Err(Error::unsupported(format!("a saved blob of the type {kind:?} cannot be read"))),
        },
    }
}

/// Whether a message is a tensor, or a chunk of one.
pub fn is_tensor(proto: &BlobProto) -> bool {
    proto.r#type.as_deref() == Some(TENSOR)
}

/// The chunks of one tensor, in any order. The whole is allocated only once its elements have all been seen.
#[derive(Default)]
pub struct Chunks {
    shape: Shape,
    parts: Vec<(usize, Tensor)>,
    count: usize,
}

impl Chunks {
    /// Adds a chunk, and gives the tensor if that was the last.
    pub fn add(&mut self, mut chunk: TensorProto) -> Result<Option<Tensor>> {
        let shape = shape_of(&chunk)?;
        let total = element_count(DType::U8, &shape)?;
        let (begin, end) = chunk
            .segment
            .take()
            .map_or((0, total as i64), |segment| (segment.begin.unwrap_or_default(), segment.end.unwrap_or_default()));
        ensure!(
            0 <= begin && begin <= end && end <= total as i64,
            "a chunk holds the elements {begin} to {end} of {total}"
        );
        chunk.dims = vec![end - begin];
        let part = tensor_from_proto(&chunk)?;
        let fits = self.parts.first().is_none_or(|(_, first)| first.dtype() == part.dtype() && self.shape == shape);
        ensure!(fits, "its chunks differ in type or shape");
        self.shape = shape;
        self.count += part.len();
        self.parts.push((begin as usize, part));
        if self.count < total {
            return Ok(None);
        }
        std::mem::take(self).join().map(Some)
    }

    /// The number of elements added so far, and the number in the whole tensor.
    pub fn progress(&self) -> (usize, usize) {
        (self.count, self.shape.iter().product())
    }

    fn join(mut self) -> Result<Tensor> {
        if let [(_, only)] = &self.parts[..] {
            return Ok(only.reshaped(&self.shape)?);
        }
        self.parts.sort_by_key(|(start, _)| *start);
        let mut whole = Tensor::zeros(self.parts[0].1.dtype(), &self.shape)?;
        let mut filled = 0;
        for (start, part) in self.parts {
            ensure!(start == filled, "its chunks overlap or leave a gap at the element {filled}");
            by_size!(part.dtype(), T => whole.bits_mut::<T>()?[start..][..part.len()].clone_from_slice(part.bits()?));
            filled += part.len();
        }
        Ok(whole)
    }
}
