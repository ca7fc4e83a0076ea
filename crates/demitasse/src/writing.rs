//! Writes a model in other formats.

use std::path::{Path, PathBuf};

use demitasse_formats::{write_atomically, write_safetensors};
use demitasse_graph::Lowered;
use demitasse_proto::{Message, NetDef};
use demitasse_runtime::{Error, Result, Value};

use crate::loader::file_error;

/// A protobuf message holds 2 GB. This leaves room for the nodes.
const MOST_WEIGHT_BYTES: usize = i32::MAX as usize - (64 << 20);

fn write(path: &Path, parts: &[&[u8]]) -> Result<()> {
    write_atomically(path, |file| parts.iter().try_for_each(|part| file.write_all(part))).map_err(file_error)
}

/// Writes an ONNX file. If the weights do not fit, they go to a second one, with `.data` after its name.
pub(crate) fn onnx(lowered: &Lowered, path: &Path) -> Result<Vec<PathBuf>> {
    let size: usize = lowered.constants.iter().map(|(_, tensor)| tensor.len() * tensor.dtype().size()).sum();
    let name = format!("{}.data", path.file_name().unwrap_or_default().display());
    let (model, outside) = lowered.to_onnx((size > MOST_WEIGHT_BYTES).then_some(&name))?;
    let mut written = vec![path.to_owned()];
    if !outside.is_empty() {
        written.push(path.with_file_name(name));
        write(&written[1], &outside.iter().map(|tensor| Ok(tensor.as_bytes()?)).collect::<Result<Vec<_>>>()?)?;
    }
    write(path, &[&model.encode()]).map(|()| written)
}

pub(crate) fn safetensors(weights: Vec<(String, Value)>, path: &Path) -> Result<()> {
    let unwritable = weights.iter().filter(|(_, value)| value.as_tensor().is_none()).map(|(name, _)| name);
    if let names @ [_, ..] = &unwritable.collect::<Vec<_>>()[..] {
        return Err(Error::unsupported(format!("safetensors holds only plain tensors, and these are not: {names:?}")));
    }
    let tensors = weights.into_iter().filter_map(|(name, value)| Some((name, value.as_tensor()?.clone())));
    write_safetensors(path, &tensors.collect::<Vec<_>>()).map_err(file_error)
}

pub(crate) fn net(net: &NetDef, path: &Path, as_text: bool) -> Result<()> {
    write(path, &[&if as_text { net.to_text().into() } else { net.encode() }])
}
