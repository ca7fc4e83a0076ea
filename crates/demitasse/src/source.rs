//! What the paths that a user gives turn out to hold.

use std::path::{Path, PathBuf};

use demitasse_formats::{Listing, ModelFile, NetFiles, onnx_files, read_external_data, read_onnx};
use demitasse_onnx::{Imported, import_onnx};
use demitasse_runtime::{Error, Result, guarded};

use crate::loader::file_error;

pub(crate) enum ModelSource {
    Nets(NetFiles),
    Onnx(PathBuf, Box<Imported>),
}

impl ModelSource {
    /// A folder that holds both gives its Caffe2 nets.
    pub fn find(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let listing = Listing::new(paths).map_err(file_error)?;
        let error = match (NetFiles::find(&listing), paths) {
            (Err(error), [_]) => file_error(error),
            (found, _) => return found.map(Self::Nets).map_err(file_error),
        };
        match &onnx_files(&listing)[..] {
            [] => Err(error),
            [file] => Self::onnx(&listing, file),
            files => {
                let paths: Vec<_> = files.iter().map(|file| &file.path).collect();
                Err(Error::new(format!("there are {} ONNX models: {paths:?}", paths.len())).help("name the one to use"))
            }
        }
    }

    /// The files on disk that hold it.
    #[cfg(feature = "cli")]
    pub fn paths(&self) -> Vec<&Path> {
        let paths = match self {
            Self::Nets(NetFiles { init, predict, weights }) => {
                let nets = init.iter().chain([predict]).map(|file| &file.path);
                nets.chain(weights.iter().map(|file| &file.path)).collect()
            }
            Self::Onnx(path, _) => vec![path],
        };
        // The path of an entry leads through its archive.
        paths.into_iter().filter_map(|path| path.ancestors().find(|path| path.is_file())).collect()
    }

    fn onnx(listing: &Listing, file: &ModelFile) -> Result<Self> {
        let path = &file.path;
        let model = read_onnx(file).map_err(file_error)?;
        let external = |location: &str, offset, dtype, shape: &[usize]| {
            read_external_data(listing, file, location, offset, dtype, shape).map_err(file_error)
        };
        let imported = guarded(|| import_onnx(model, &external));
        Ok(Self::Onnx(path.into(), imported.map_err(|error| error.within(path.display()))?.into()))
    }
}
