//! ONNX files, and the data that large ones keep beside them.

use std::fs::File;
use std::io::{Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use demitasse_proto::Message;
use demitasse_proto::onnx::ModelProto;
use demitasse_tensor::{DType, Tensor, element_count};

use crate::archive::stays_inside;
use crate::{Content, Error, Listing, ModelFile, Result};

/// The ONNX files of a listing.
pub fn onnx_files(listing: &Listing) -> Vec<&ModelFile> {
    listing.files().filter(|file| file.content().is_ok_and(|content| content == Content::Onnx)).collect()
}

/// Reads a model, without its external data.
pub fn read_onnx(file: &ModelFile) -> Result<ModelProto> {
    ModelProto::decode(&file.bytes()?).map_err(|error| Error::undecodable(&file.path, "ONNX model", error))
}

/// Reads a tensor from a file that a model names, which must lie in the model's folder.
pub fn read_external_data(
    listing: &Listing,
    model: &ModelFile,
    location: &str,
    offset: u64,
    dtype: DType,
    shape: &[usize],
) -> Result<Tensor> {
    let is_unpacked = model.unpacked.is_some();
    let model = model.path.as_path();
    let folder = model.parent().unwrap_or(model);
    let outside = || Error::new(model, format!("{location:?} is outside its folder"));
    if !stays_inside(location.as_ref()) {
        return Err(outside());
    }
    let path = folder.join(location);
    if is_unpacked {
        let bytes = listing.files().find(|file| file.path == path).and_then(|file| file.unpacked.as_deref());
        let bytes =
            bytes.ok_or_else(|| Error::new(model, format!("it needs {location:?}, which did not come with it")))?;
        return read_tensor(Cursor::new(bytes), &path, offset, dtype, shape);
    }
    // Caches keep both files as links into one store, so the folder that the model really lies in counts too.
    let real = path.canonicalize().map_err(Error::io(&path))?;
    let real_model = model.canonicalize().map_err(Error::io(model))?;
    let folders = [folder.join(".").canonicalize().ok(), real_model.parent().map(Path::to_owned)];
    if !folders.iter().flatten().any(|folder| real.starts_with(folder)) || !real.is_file() {
        return Err(outside());
    }
    read_tensor(File::open(real).map_err(Error::io(&path))?, &path, offset, dtype, shape)
}

fn read_tensor(mut file: impl Read + Seek, path: &Path, offset: u64, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let wanted = element_count(dtype, shape).map_err(|error| Error::new(path, error))? * dtype.size();
    let found = file.seek(SeekFrom::End(0)).map_err(Error::io(path))?.saturating_sub(offset);
    if found < wanted as u64 {
        return Err(Error::new(path, format!("it has {found} bytes from {offset} on, but {wanted} are wanted")));
    }
    let mut tensor = Tensor::zeros(dtype, shape).map_err(|error| Error::new(path, error))?;
    let bytes = tensor.as_mut_bytes().map_err(|error| Error::new(path, error))?;
    file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(bytes)).map_err(Error::io(path))?;
    Ok(tensor)
}
