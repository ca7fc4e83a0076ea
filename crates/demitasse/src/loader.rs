use std::ops::Deref;
use std::path::Path;

use demitasse_caffe::Translated;
use demitasse_compiler::Options;
use demitasse_formats::database::Cursor;
use demitasse_formats::{Content, ModelFile, NetFile, NetFiles};
use demitasse_kernels::Precision;
use demitasse_onnx::Imported;
use demitasse_proto::NetDef;
use demitasse_runtime::{Error, ErrorKind, Result};
use demitasse_tensor::Tensor;

use crate::Model;
use crate::source::{ModelSource, OnnxFile};

/// Opens the model in a folder, an archive, an ONNX file, or a predict net that needs no weights. [`Loader`] has the options.
pub fn load(path: impl AsRef<Path>) -> Result<Model> {
    Loader::new().load([path])
}

/// Opens models, with options. Everything runs on the CPU, whichever device the nets name.
///
/// ```no_run
/// let model = demitasse::Loader::new().outputs(["pool10"]).threads(2).load(["init_net.pb", "predict_net.pb"])?;
/// # Ok::<(), demitasse::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Loader {
    options: Options,
}

impl Loader {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes the model return these blobs. The default is those that the net declares, or else leaves unread.
    #[must_use]
    pub fn outputs(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.outputs = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Limits the threads that one run uses.
    ///
    /// The default, which zero also asks for, is `DEMITASSE_NUM_THREADS`, then `OMP_NUM_THREADS`, then the number of
    /// CPUs that the process may use.
    #[must_use]
    pub fn threads(mut self, count: usize) -> Self {
        self.options.threads = count;
        self
    }

    /// Chooses what the CPU multiplies in. Where [`Precision::is_available`] is false, the model stays in float32.
    #[must_use]
    pub fn precision(mut self, precision: Precision) -> Self {
        self.options.precision = precision;
        self
    }

    #[doc(hidden)]
    #[must_use]
    pub fn device(mut self, device: demitasse_tensor::Device) -> Self {
        self.options.device = device;
        self
    }

    #[doc(hidden)]
    #[must_use]
    pub fn outer_workspace(mut self, outer: Option<demitasse_runtime::Workspace>) -> Self {
        self.options.outer = outer;
        self
    }

    /// Allows operators that run code or touch files. By default a model that has one is refused.
    #[must_use]
    pub fn trusted(mut self, trusted: bool) -> Self {
        self.options.trusted = trusted;
        self
    }

    /// Finds an init net and a predict net among files, in any order, folders and archives, or else an ONNX file,
    /// or else Caffe 1's `.prototxt` and `.caffemodel`.
    ///
    /// A checkpoint, a Detectron pickle, an `.npz` or a safetensors file can stand in for the init net, and a predictor
    /// database for both nets. A pickle never runs code.
    pub fn load(&self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Model> {
        self.open_source(ModelSource::find(&Vec::from_iter(paths))?, |_, _| {})
    }

    /// [`Self::load`] for files that may be in memory. It also tells which ONNX file the model came from, if any.
    #[doc(hidden)]
    pub fn load_files(&self, named: Vec<ModelFile>, nearby: Vec<ModelFile>) -> Result<(Model, Option<OnnxFile>)> {
        match ModelSource::among(named, nearby)? {
            ModelSource::Onnx(source) => Ok((self.open_imported(source.imported?)?, Some(source.file))),
            source => Ok((self.open_source(source, |_, _| {})?, None)),
        }
    }

    /// Reads the two nets from memory, each in the binary or the text format.
    pub fn load_bytes(&self, init_net: &[u8], predict_net: &[u8]) -> Result<Model> {
        let predict = NetFile { path: "the predict net".into(), bytes: predict_net }.decode().map_err(file_error)?;
        self.open(Some(&NetFile { path: "the init net".into(), bytes: init_net }), Vec::new(), predict, |_, _| {})
    }

    /// `progress` hears how many of how many operators of the init net have run.
    pub(crate) fn open_source(&self, source: ModelSource, progress: impl Fn(usize, usize)) -> Result<Model> {
        match source {
            ModelSource::Nets(files) => self.open_files(files, progress),
            ModelSource::Onnx(source) => self.open_imported(source.imported?),
            ModelSource::Caffe(.., translated) => {
                let mut init = translated.placeholder().into_iter().map(Ok);
                let Translated { net, weights, .. } = *translated;
                demitasse_compiler::Model::from_nets(&mut init, weights, net, &self.options).map(Model)
            }
        }
    }

    #[doc(hidden)]
    pub fn open_imported(&self, imported: Imported) -> Result<Model> {
        demitasse_compiler::Model::from_onnx(imported, &self.options).map(Model)
    }

    fn open_files(&self, files: NetFiles, progress: impl Fn(usize, usize)) -> Result<Model> {
        let weights = files.weights.as_ref().map(read_weights).transpose()?.unwrap_or_default();
        self.open(files.init.as_ref(), weights, files.predict.decode().map_err(file_error)?, progress)
    }

    fn open(
        &self,
        init: Option<&NetFile<impl Deref<Target = [u8]>>>,
        weights: Vec<(String, Tensor)>,
        predict: NetDef,
        progress: impl Fn(usize, usize),
    ) -> Result<Model> {
        let operators = init.map(NetFile::open).transpose().map_err(file_error)?.map(|(_, operators)| operators);
        let total = operators.as_ref().map_or(0, ExactSizeIterator::len);
        let mut operators = operators.into_iter().flatten().enumerate().map(|(done, operator)| {
            progress(done, total);
            operator.map_err(file_error)
        });
        demitasse_compiler::Model::from_nets(&mut operators, weights, predict, &self.options).map(Model)
    }
}

pub(crate) fn read_weights(file: &ModelFile) -> Result<Vec<(String, Tensor)>> {
    match file.content().map_err(file_error)? {
        Content::Database => demitasse_ops::read_saved_tensors(Cursor::untrusted(file).map_err(file_error)?),
        _ => demitasse_formats::read_weights(file).map_err(file_error),
    }
}

pub(crate) fn file_error(error: demitasse_formats::Error) -> Error {
    let converted = Error::of_kind(if error.is_io { ErrorKind::Io } else { ErrorKind::Invalid }, error.to_string());
    error.help.into_iter().fold(converted, Error::help)
}
