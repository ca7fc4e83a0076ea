//! What the paths that a user gives turn out to hold.

use std::path::{Path, PathBuf};

use demitasse_formats::{NetFiles, onnx_files, read_external_data, read_onnx};
use demitasse_graph::{Imported, import_onnx};
use demitasse_runtime::{Error, Result, guarded};

use crate::loader::file_error;

pub(crate) enum Source {
    Nets(NetFiles),
    Onnx(PathBuf, Box<Imported>),
}

impl Source {
    /// A folder that holds both gives its Caffe2 nets.
    pub fn find(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let (error, path) = match (NetFiles::find(paths), paths) {
            (Err(error), [path]) => (file_error(error), path),
            (found, _) => return found.map(Self::Nets).map_err(file_error),
        };
        match &onnx_files(path.as_ref())[..] {
            [] => Err(error),
            [file] => Self::onnx(file),
            files => {
                Err(Error::new(format!("there are {} ONNX models: {files:?}", files.len())).help("name the one to use"))
            }
        }
    }

    /// The files that hold it.
    #[cfg(feature = "cli")]
    pub fn paths(&self) -> Vec<&PathBuf> {
        match self {
            Self::Nets(files) => {
                files.init.iter().chain([&files.predict]).map(|file| &file.path).chain(&files.weights).collect()
            }
            Self::Onnx(path, _) => vec![path],
        }
    }

    fn onnx(path: &Path) -> Result<Self> {
        let model = read_onnx(path).map_err(file_error)?;
        let external = |location: &str, offset, dtype, shape: &[usize]| {
            read_external_data(path, location, offset, dtype, shape).map_err(file_error)
        };
        let imported = guarded(|| import_onnx(demitasse_ops::registry(), model, &external));
        Ok(Self::Onnx(path.into(), imported.map_err(|error| error.within(path.display()))?.into()))
    }
}
