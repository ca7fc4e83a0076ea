//! Reading nets, and telling a model's init net from its predict net.

use std::collections::HashSet;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use demitasse_proto::{Message, NetDef, OperatorDef};

use crate::content::decode_text;
use crate::listing::Candidate;
use crate::{Bytes, Content, Error, Listing, ModelFile, Result, predictor};

/// The operators of a net, each decoded only when it is asked for.
pub type Operators<'a> = Box<dyn ExactSizeIterator<Item = Result<OperatorDef>> + 'a>;

/// A net in the binary or the text format.
pub struct NetFile<B = Bytes> {
    /// The file's name, for errors.
    pub path: PathBuf,
    /// The file's content.
    pub bytes: B,
}

impl NetFile {
    /// Reads a file that may be a net.
    fn read(file: &ModelFile) -> Result<Self> {
        match file.content()? {
            Content::Text | Content::Binary => Ok(Self { path: file.path.clone(), bytes: file.bytes()? }),
            other => Err(other.instead_of("a Caffe2 net", &file.path)),
        }
    }
}

impl<B: Deref<Target = [u8]>> NetFile<B> {
    /// Returns the net without its operators, and an iterator over the operators.
    pub fn open(&self) -> Result<(NetDef, Operators<'_>)> {
        let bytes = &*self.bytes;
        // The caller may keep operators until no memory is left to word an error in, so this one is made beforehand.
        let mut no_memory = Some(Error::new(&self.path, demitasse_proto::Error::NoMemory));
        let mut damaged = move |error| {
            let prepared = no_memory.take_if(|_| error == demitasse_proto::Error::NoMemory);
            prepared.unwrap_or_else(|| Error::undecodable(&self.path, "Caffe2 net", error))
        };
        // A binary net with nothing but a name is printable too, so text that fails gets a second reading.
        let as_text = match Content::of(bytes) {
            Content::Text => Some(self.parse_text()),
            Content::Binary | Content::Empty => None,
            other => return Err(other.instead_of("a Caffe2 net", &self.path)),
        };
        match (as_text, NetDef::decode_streaming(bytes)) {
            (Some(Ok(mut net)), _) => {
                let operators = std::mem::take(&mut net.op);
                Ok((net, Box::new(operators.into_iter().map(Ok))))
            }
            (Some(Err(error)), binary) if binary.as_ref().ok().is_none_or(|(header, _)| header.encode() != bytes) => {
                Err(error)
            }
            (_, binary) => {
                let (header, operators) = binary.map_err(&mut damaged)?;
                Ok((header, Box::new(operators.map(move |operator| operator.map_err(&mut damaged)))))
            }
        }
    }

    fn parse_text(&self) -> Result<NetDef> {
        let text = decode_text(&self.bytes, &self.path)?;
        NetDef::from_text(&text).map_err(|error| Error::new(&self.path, error))
    }

    /// The whole net.
    pub fn decode(&self) -> Result<NetDef> {
        let (mut net, operators) = self.open()?;
        net.op.try_reserve_exact(operators.len()).map_err(Error::no_memory(&self.path))?;
        for operator in operators {
            net.op.push(operator?);
        }
        Ok(net)
    }

    /// Whether one of the first operators reads a blob that the net has not written, as a predict net does.
    fn takes_input(&self, max_operators: usize) -> Result<bool> {
        let (header, operators) = self.open()?;
        let mut written = HashSet::new();
        if operators.len() == 0 && header.name.is_none() {
            return Err(Error::new(&self.path, "it holds no net"));
        }
        for operator in operators.take(max_operators) {
            let operator = operator?;
            if operator.r#type.is_none() {
                return Err(Error::new(&self.path, "it is a protobuf message, but not a Caffe2 net"));
            } else if operator.input.iter().any(|name| !written.contains(name)) {
                return Ok(true);
            }
            written.try_reserve(operator.output.len()).map_err(Error::no_memory(&self.path))?;
            written.extend(operator.output);
        }
        Ok(false)
    }
}

/// The nets of one model.
#[allow(missing_docs)]
pub struct NetFiles {
    pub init: Option<NetFile>,
    pub predict: NetFile,
    /// A pickle, an `.npz`, a safetensors file or a database that stands in for the init net, or adds to it.
    pub weights: Option<ModelFile>,
}

impl NetFiles {
    /// Finds the nets by their content. A predict net alone must be named as a file.
    pub fn find(Listing { first_path, candidates }: &Listing) -> Result<Self> {
        let mut inits = Vec::new();
        let mut predicts = Vec::new();
        let mut refusals = Vec::new();
        let mut named_weights = Vec::new();
        let mut nearby_weights = Vec::new();
        for Candidate { file, is_named } in candidates {
            if let Ok(Content::Pickle | Content::Safetensors | Content::Npz | Content::Database) = file.content() {
                if *is_named {
                    named_weights.push(file);
                } else {
                    nearby_weights.push(file);
                }
                continue;
            }
            // Once the predict net is found, a larger one that starts with a fill is not decoded whole just to be sure.
            let depth = if predicts.is_empty() { usize::MAX } else { 1 };
            match NetFile::read(file).and_then(|file| Ok((file.takes_input(depth)?, file))) {
                Ok((true, file)) => predicts.push(file),
                Ok((false, file)) => inits.push(file),
                Err(error) if *is_named => return Err(error),
                Err(error) => refusals.push(error),
            }
        }

        // Models are often published with a second copy of the predict net, as text.
        predicts.dedup_by(|a, b| a.decode().is_ok_and(|a| b.decode().is_ok_and(|b| a == b)));
        let weights = if named_weights.is_empty() && inits.is_empty() { nearby_weights } else { named_weights };
        if predicts.is_empty() {
            let databases = weights.iter().filter(|file| file.content().ok() == Some(Content::Database));
            let mut models =
                databases.filter_map(|file| predictor::read(file).transpose()).collect::<Result<Vec<_>>>()?;
            if models.len() == 1 {
                return Ok(models.remove(0));
            }
        }
        let [predict_paths, init_paths] =
            [&predicts, &inits].map(|files| files.iter().map(|file| &file.path).collect());
        let weight_paths: Vec<_> = weights.iter().map(|file| &file.path).collect();
        for (role, names) in
            [("predict nets", &predict_paths), ("init nets", &init_paths), ("files of weights", &weight_paths)]
        {
            if names.len() > 1 {
                return Err(Error::new(first_path, format!("there are {} {role}: {names:?}", names.len()))
                    .help("name the files to use"));
            }
        }
        let weights = weights.first().map(|&file| file.clone());
        let in_folder = candidates.iter().any(|candidate| !candidate.is_named);
        match (inits.pop(), predicts.pop()) {
            (None, Some(_)) if in_folder && weights.is_none() => {
                Err(missing(first_path, "init net, which holds the weights", refusals))
            }
            (init, Some(predict)) => Ok(Self { init, predict, weights }),
            (_, None) => Err(missing(first_path, "predict net, which computes outputs from inputs", refusals)),
        }
    }
}

/// The error for a net that was not found. It tells why the files whose names suggest a net were passed over.
fn missing(first_path: &Path, net: &str, refusals: Vec<Error>) -> Error {
    let mut error = Error::new(first_path, format!("there is no {net}"));
    if crate::database::is_leveldb(first_path) {
        error.problem += ", and a model is never read from a LevelDB, whose library cannot be given a stranger's files";
        error.help = Some("Load it in a workspace, and Save it as a minidb".into());
    }
    for refusal in refusals {
        let name = Path::new(&refusal.file).file_name().unwrap_or_default().to_string_lossy();
        if [".pb", ".prototxt", ".model", ".zip", ".tar", "gz", "init", "predict"]
            .iter()
            .any(|part| name.contains(part))
        {
            error.problem += &format!("\n{refusal}");
            error.help = refusal.help.or(error.help);
        }
    }
    error
}
