//! Files of named weights.

use std::path::Path;

use demitasse_tensor::{DType, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::error::Outcome;
use crate::npy::numbers_of_npz;
use crate::{Content, Draft, Error, ModelFile, Result, pickle};

const TYPES: [(DType, Dtype); 13] = [
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::Bool, Dtype::BOOL),
];

/// [`read_arrays`], with float64 made float32: NumPy makes such arrays unless told otherwise, and no layer takes them.
pub fn read_weights(file: &ModelFile) -> Result<Vec<(String, Tensor)>> {
    let mut weights = read_arrays(file)?;
    for (_, tensor) in weights.iter_mut().filter(|(_, tensor)| tensor.dtype() == DType::F64) {
        *tensor = tensor.cast(DType::F32).map_err(|problem| Error::new(&file.path, problem))?;
    }
    Ok(weights)
}

/// Reads a pickled dictionary of arrays, as Detectron saves, an `.npz` or a safetensors file.
pub fn read_arrays(file: &ModelFile) -> Result<Vec<(String, Tensor)>> {
    let path = &file.path;
    let decode = |decode: fn(&[u8]) -> Outcome<_>| decode(&file.bytes()?).map_err(|problem| Error::new(path, problem));
    let weights: Vec<(String, Tensor)> = match file.content()? {
        Content::Npz => decode(numbers_of_npz)?,
        Content::Pickle => decode(pickle::arrays)?,
        Content::Safetensors => decode(safetensors)?,
        other => return Err(other.instead_of("a file of weights", path)),
    };
    if weights.is_empty() { Err(Error::new(path, "it holds no arrays")) } else { Ok(weights) }
}

fn safetensors(bytes: &[u8]) -> Outcome<Vec<(String, Tensor)>> {
    let file = SafeTensors::deserialize(bytes)?;
    let read = |(name, view): (String, TensorView<'_>)| {
        let Some(&(dtype, _)) = TYPES.iter().find(|(_, stored)| *stored == view.dtype()) else {
            return Err(format!("{name:?} holds {:?}, which no tensor can", view.dtype()).into());
        };
        let mut tensor = Tensor::zeros(dtype, view.shape())?;
        tensor.as_mut_bytes()?.copy_from_slice(view.data());
        Ok((name, tensor))
    };
    file.tensors().into_iter().map(read).collect()
}

/// Writes tensors of numbers as the draft of a safetensors file.
pub fn draft_safetensors(path: &Path, tensors: &[(String, Tensor)]) -> Result<Draft> {
    let encode = || -> Outcome<_> {
        let packed =
            tensors.iter().map(|(_, tensor)| tensor.contiguous()).collect::<std::result::Result<Vec<_>, _>>()?;
        let mut views = Vec::new();
        for ((name, _), tensor) in tensors.iter().zip(&packed) {
            let (_, stored) =
                TYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype()).ok_or(format!("{name:?} holds strings"))?;
            views.push((name, TensorView::new(*stored, tensor.shape().into(), tensor.as_bytes()?)?));
        }
        Ok(safetensors::serialize(views, None)?)
    };
    let bytes = encode().map_err(|problem| Error::new(path, problem))?;
    Draft::with_content(path, &[&bytes])
}
