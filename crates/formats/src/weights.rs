//! Files of named weights.

use std::path::Path;

use demitasse_tensor::{DType, Tensor};
use safetensors::{Dtype, SafeTensors};

use crate::npy::Outcome;
use crate::{Content, Error, Result, pickle, read_npz};

/// Reads a pickled dictionary of arrays, as Detectron saves, an `.npz` or a safetensors file.
///
/// Arrays of float64 become float32: NumPy makes them unless told otherwise, and no layer takes them.
pub fn read_weights(path: &Path) -> Result<Vec<(String, Tensor)>> {
    let decode = |decode: fn(&[u8]) -> Outcome<_>| {
        decode(&std::fs::read(path).map_err(Error::io(path))?).map_err(|problem| Error::new(path, problem))
    };
    let mut weights: Vec<(String, Tensor)> = match Content::of_file(path)? {
        Content::Zip => read_npz(path)?,
        Content::Pickle => decode(pickle::arrays)?,
        Content::Safetensors => decode(safetensors)?,
        other => return Err(other.instead_of("a file of weights", path)),
    };
    for (_, tensor) in weights.iter_mut().filter(|(_, tensor)| tensor.dtype() == DType::F64) {
        *tensor = tensor.cast(DType::F32).map_err(|problem| Error::new(path, problem))?;
    }
    if weights.is_empty() { Err(Error::new(path, "it holds no arrays")) } else { Ok(weights) }
}

fn safetensors(bytes: &[u8]) -> Outcome<Vec<(String, Tensor)>> {
    let file = SafeTensors::deserialize(bytes)?;
    let read = |(name, view): (String, safetensors::tensor::TensorView<'_>)| {
        // Apart from the case of `BOOL`, the two enums spell their variants alike.
        let spelled = |dtype: &&DType| format!("{dtype:?}") == format!("{:?}", view.dtype());
        let dtype = if view.dtype() == Dtype::BOOL { Some(&DType::Bool) } else { DType::ALL.iter().find(spelled) };
        let mut tensor = Tensor::zeros(
            *dtype.ok_or(format!("{name:?} holds {:?}, which no tensor can", view.dtype()))?,
            view.shape(),
        )?;
        tensor.as_mut_bytes()?.copy_from_slice(view.data());
        Ok((name, tensor))
    };
    file.tensors().into_iter().map(read).collect()
}
