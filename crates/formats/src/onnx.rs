//! ONNX files, and the data that large ones keep beside them.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use demitasse_proto::Message;
use demitasse_proto::onnx::ModelProto;
use demitasse_tensor::{DType, Tensor, element_count};

use crate::{Content, Error, Result};

/// The ONNX files among a folder's files, or the file itself if it is one.
pub fn onnx_files(path: &Path) -> Vec<PathBuf> {
    let listed = path.read_dir().map(|entries| entries.flatten().map(|entry| entry.path()).collect());
    let mut files: Vec<_> = listed.unwrap_or_else(|_| vec![path.into()]);
    files.retain(|file| file.is_file() && Content::of_file(file).is_ok_and(|content| content == Content::Onnx));
    files.sort();
    files
}

/// Reads a model, without its external data.
pub fn read_onnx(path: &Path) -> Result<ModelProto> {
    ModelProto::decode(&std::fs::read(path).map_err(Error::io(path))?).map_err(|error| {
        Error::new(path, format!("it is not a whole ONNX model: {error}"))
            .help("if it was downloaded, it may be cut off")
    })
}

/// Reads a tensor from a file that a model names, which must lie in the model's folder.
pub fn read_external_data(model: &Path, location: &str, offset: u64, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let (folder, outside) =
        (model.parent().unwrap_or(model), || Error::new(model, format!("{location:?} is outside its folder")));
    if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let path = folder.join(location);
    // Caches keep both files as links into one store, so the folder that the model really lies in counts too.
    let (real, real_model) =
        (path.canonicalize().map_err(Error::io(&path))?, model.canonicalize().map_err(Error::io(model))?);
    let homes = [folder.join(".").canonicalize().ok(), real_model.parent().map(Path::to_owned)];
    if !homes.iter().flatten().any(|home| real.starts_with(home)) || !real.is_file() {
        return Err(outside());
    }
    let mut file = File::open(real).map_err(Error::io(&path))?;
    let wanted = element_count(dtype, shape).map_err(|error| Error::new(model, error))? * dtype.size();
    let found = file.metadata().map_err(Error::io(&path))?.len().saturating_sub(offset);
    if found < wanted as u64 {
        return Err(Error::new(&path, format!("it has {found} bytes from {offset} on, but {wanted} are wanted")));
    }
    let mut tensor = Tensor::zeros(dtype, shape).map_err(|error| Error::new(model, error))?;
    let bytes = tensor.as_mut_bytes().map_err(|error| Error::new(model, error))?;
    file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(bytes)).map_err(Error::io(&path))?;
    Ok(tensor)
}
