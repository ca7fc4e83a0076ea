//! What the paths that a user gives turn out to hold.

use std::path::{Path, PathBuf};

use demitasse_caffe::Translated;
use demitasse_formats::{CaffeFiles, Listing, ModelFile, NetFiles, onnx_files, read_external_data, read_onnx};
use demitasse_onnx::{Imported, import_onnx};
use demitasse_runtime::{Error, Result, guarded};

use crate::loader::file_error;

pub(crate) enum ModelSource {
    Nets(NetFiles),
    Onnx(PathBuf, Box<Imported>),
    /// The paths of the `.prototxt` and of the `.caffemodel`, and the net that they make.
    Caffe(PathBuf, Option<PathBuf>, Box<Translated>),
}

impl ModelSource {
    /// A folder that holds several formats gives its Caffe2 nets, or else its ONNX file, or else its Caffe 1 model.
    pub fn find(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let listing = Listing::new(paths).map_err(file_error)?;
        let error = match NetFiles::find(&listing) {
            Ok(files) => return Ok(Self::Nets(files)),
            Err(error) => file_error(error),
        };
        let onnx = if paths.len() == 1 { onnx_files(&listing) } else { Vec::new() };
        match &onnx[..] {
            [] => Self::caffe(CaffeFiles::find(&listing).map_err(file_error)?.ok_or(error)?),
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
            Self::Caffe(definition, weights, _) => [definition].into_iter().chain(weights).collect(),
        };
        // The path of an entry leads through its archive.
        paths.into_iter().filter_map(|path| path.ancestors().find(|path| path.is_file())).collect()
    }

    fn caffe(CaffeFiles { definition: (path, net), weights }: CaffeFiles) -> Result<Self> {
        let (weights_path, weights) = weights.unzip();
        let translated = guarded(|| demitasse_caffe::translate(net, weights.unwrap_or_default(), &Default::default()));
        let translated = translated.map_err(|error| error.within(path.display()))?;
        Ok(Self::Caffe(path, weights_path, translated.into()))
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
