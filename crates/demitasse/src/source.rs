//! What the paths that a user gives turn out to hold.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use demitasse_caffe::Translated;
use demitasse_formats::{CaffeFiles, Listing, ModelFile, NetFiles, onnx_files, read_external_data, read_onnx};
use demitasse_onnx::{Description, Imported, import_onnx};
use demitasse_runtime::{Error, Result, guarded};

use crate::loader::file_error;

pub(crate) enum ModelSource {
    Nets(NetFiles),
    Onnx(Box<OnnxSource>),
    /// The paths of the `.prototxt` and of the `.caffemodel`, and the net that they make.
    Caffe(PathBuf, Option<PathBuf>, Box<Translated>),
}

pub(crate) struct OnnxSource {
    pub file: OnnxFile,
    /// A file that cannot be imported can still be described.
    pub imported: Result<Imported>,
}

/// The ONNX file that a model came from.
#[doc(hidden)]
pub struct OnnxFile {
    /// For an entry of an archive, the archive's path and then its own.
    pub path: PathBuf,
    /// The files beside it that hold its tensors, as it names them.
    pub external_files: BTreeSet<String>,
    pub description: Description,
}

impl ModelSource {
    /// A folder that holds several formats gives its Caffe2 nets, or else its ONNX file, or else its Caffe 1 model.
    pub fn find(paths: &[impl AsRef<Path>]) -> Result<Self> {
        Self::among(paths.iter().map(|path| ModelFile::on_disk(path.as_ref())).collect(), Vec::new())
    }

    /// [`Self::find`] for files that may be in memory. The `nearby` ones hold an ONNX file's external data.
    pub fn among(named: Vec<ModelFile>, nearby: Vec<ModelFile>) -> Result<Self> {
        let is_single = named.len() == 1;
        let listing = Listing::of_files(named, nearby).map_err(file_error)?;
        let error = match NetFiles::find(&listing) {
            Ok(files) => return Ok(Self::Nets(files)),
            Err(error) => file_error(error),
        };
        let onnx = if is_single { onnx_files(&listing) } else { Vec::new() };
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
            Self::Onnx(source) => vec![&source.file.path],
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
        let description = Description::of(&model);
        let external_files = RefCell::new(BTreeSet::new());
        let external = |location: &str, offset, dtype, shape: &[usize]| {
            external_files.borrow_mut().insert(location.to_owned());
            read_external_data(listing, file, location, offset, dtype, shape).map_err(file_error)
        };
        let imported = guarded(|| import_onnx(model, &external)).map_err(|error| error.within(path.display()));
        let file = OnnxFile { path: path.clone(), external_files: external_files.take(), description };
        Ok(Self::Onnx(OnnxSource { file, imported }.into()))
    }
}
