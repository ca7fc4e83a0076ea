//! Writes a model in other formats.

use std::path::{Path, PathBuf};

use demitasse_formats::{Draft, draft_safetensors};
use demitasse_onnx::Lowered;
use demitasse_proto::{Message, NetDef};
use demitasse_runtime::{Error, Result, Value};

use crate::loader::file_error;

/// A protobuf message holds 2 GB. This leaves room for the nodes.
const MAX_WEIGHT_BYTES: usize = i32::MAX as usize - (64 << 20);

fn draft(path: &Path, parts: &[&[u8]]) -> Result<Draft> {
    Draft::with_content(path, parts).map_err(file_error)
}

/// Writes an ONNX file. If the weights do not fit, they go to a second one, with `.data` after its name.
pub(crate) fn onnx(lowered: &Lowered, path: &Path) -> Result<Vec<PathBuf>> {
    let size: usize = lowered.constants.iter().map(|(_, tensor)| tensor.len() * tensor.dtype().size()).sum();
    let name = format!("{}.data", path.file_name().unwrap_or_default().display());
    let (model, outside) = lowered.to_onnx((size > MAX_WEIGHT_BYTES).then_some(&name))?;
    let graph = draft(path, &[&model.encode()])?;
    if outside.is_empty() {
        graph.publish().map_err(file_error)?;
        return Ok(vec![path.into()]);
    }
    let data_path = path.with_file_name(name);
    let data = outside.iter().map(|tensor| Ok(tensor.as_bytes()?)).collect::<Result<Vec<_>>>()?;
    graph.publish_with(draft(&data_path, &data)?).map_err(file_error)?;
    Ok(vec![path.into(), data_path])
}

/// Writes Python source, and its weights beside it.
#[cfg(feature = "cli")]
pub(crate) fn torch(source: &str, weights: &[(String, demitasse_tensor::Tensor)], path: &Path) -> Result<Vec<PathBuf>> {
    let weights_path = path.with_extension("safetensors");
    let weights = draft_safetensors(&weights_path, weights).map_err(file_error)?;
    draft(path, &[source.as_bytes()])?.publish_with(weights).map_err(file_error)?;
    Ok(vec![path.into(), weights_path])
}

pub(crate) fn safetensors(weights: Vec<(String, Value)>, path: &Path) -> Result<()> {
    let unwritable = weights.iter().filter(|(_, value)| value.as_tensor().is_none()).map(|(name, _)| name);
    if let names @ [_, ..] = &unwritable.collect::<Vec<_>>()[..] {
        return Err(Error::unsupported(format!("safetensors holds only plain tensors, and these are not: {names:?}")));
    }
    let tensors = weights.into_iter().filter_map(|(name, value)| Some((name, value.as_tensor()?.clone())));
    draft_safetensors(path, &tensors.collect::<Vec<_>>()).and_then(Draft::publish).map_err(file_error)
}

/// The paths of the init net and the predict net in a folder.
pub(crate) fn net_paths(folder: &Path, as_text: bool) -> [PathBuf; 2] {
    let extension = if as_text { "pbtxt" } else { "pb" };
    ["init_net", "predict_net"].map(|name| folder.join(name).with_extension(extension))
}

/// Writes a model's two nets into a folder, which is made if there is none.
pub(crate) fn nets(init: &NetDef, predict: &NetDef, folder: &Path, as_text: bool) -> Result<()> {
    std::fs::create_dir_all(folder).map_err(demitasse_formats::Error::io(folder)).map_err(file_error)?;
    let encode = |net: &NetDef| if as_text { net.to_text().into() } else { net.encode() };
    let [init_path, predict_path] = net_paths(folder, as_text);
    let init = draft(&init_path, &[&encode(init)])?;
    draft(&predict_path, &[&encode(predict)])?.publish_with(init).map_err(file_error)
}
