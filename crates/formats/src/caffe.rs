//! Finds the two files of a Caffe 1 model: the `.prototxt` with its layers, and the `.caffemodel` with its weights.

use std::path::PathBuf;

use demitasse_proto::caffe::NetParameter;
use demitasse_proto::{Message, TextMessage, TextValue};

use crate::content::decode_text;
use crate::listing::Candidate;
use crate::{Content, Error, Listing, ModelFile, Result};

/// A Caffe 1 model, with the path of each part.
#[allow(missing_docs)]
pub struct CaffeFiles {
    pub definition: (PathBuf, TextMessage),
    pub weights: Option<(PathBuf, NetParameter)>,
}

/// The net in a text file, or `None` if the file has no layers.
fn read_definition(file: &ModelFile) -> Result<Option<TextMessage>> {
    let bytes = file.bytes()?;
    let Ok(text) = decode_text(&bytes, &file.path) else { return Ok(None) };
    let mut net = TextMessage::default();
    let outcome = net.merge(&text);
    if !net.values("layer").chain(net.values("layers")).any(|layer| matches!(layer, TextValue::Message(_))) {
        return Ok(None);
    }
    outcome.map_err(|error| Error::new(&file.path, error))?;
    Ok(Some(net))
}

/// Whether a net is fed by its caller, as one for deployment is, and does not read a data set.
fn declares_inputs(net: &TextMessage) -> bool {
    let is_input = |kind: &TextValue| matches!(kind, TextValue::String(kind) if kind == "Input");
    let is_input_layer =
        |layer: &TextValue| matches!(layer, TextValue::Message(layer) if layer.values("type").any(is_input));
    net.values("input").next().is_some() || net.values("layer").any(is_input_layer)
}

fn at_most_one<T>(mut found: Vec<(PathBuf, T)>, listing: &Listing, role: &str) -> Result<Option<(PathBuf, T)>> {
    if found.len() > 1 {
        let paths: Vec<_> = found.iter().map(|(path, _)| path).collect();
        let problem = format!("there are {} Caffe {role}: {paths:?}", paths.len());
        return Err(Error::new(&listing.first_path, problem).help("name the files to use"));
    }
    Ok(found.pop())
}

impl CaffeFiles {
    /// Finds the files by their content, or returns `None` if no file describes a Caffe 1 net.
    pub fn find(listing: &Listing) -> Result<Option<Self>> {
        let mut definitions = Vec::new();
        for file in listing.files().filter(|file| file.content().is_ok_and(|content| content == Content::Text)) {
            definitions.extend(read_definition(file)?.map(|net| (file.path.clone(), net)));
        }
        // A model is often published with a second net, for training.
        if definitions.iter().any(|(_, net)| declares_inputs(net)) {
            definitions.retain(|(_, net)| declares_inputs(net));
        }
        let Some(definition) = at_most_one(definitions, listing, "nets")? else { return Ok(None) };

        let mut weights = Vec::new();
        for Candidate { file, is_named } in listing.candidates.iter().filter(|each| each.file.path != definition.0) {
            let is_wanted = *is_named || file.path.extension().is_some_and(|end| end == "caffemodel");
            match read_weights(file) {
                Ok(net) => weights.push((file.path.clone(), net)),
                Err(error) if is_wanted => return Err(error),
                Err(_) => {}
            }
        }
        Ok(Some(Self { definition, weights: at_most_one(weights, listing, "files of weights")? }))
    }
}

fn read_weights(file: &ModelFile) -> Result<NetParameter> {
    const WANTED: &str = "a Caffe file of weights";
    match file.content()? {
        Content::Binary => {}
        other => return Err(other.instead_of(WANTED, &file.path)),
    }
    let net =
        NetParameter::decode(&file.bytes()?).map_err(|error| Error::undecodable(&file.path, "Caffe model", error))?;
    if net.layer.is_empty() && net.layers.is_empty() {
        return Err(Content::Binary.instead_of(WANTED, &file.path));
    }
    Ok(net)
}
