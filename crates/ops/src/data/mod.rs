//! Getting data into and out of a workspace: databases, checkpoints and queues.

mod augment;
mod image_input;
mod load;
mod queue;
mod reader;
mod rebatching;
mod save;
mod text_file;
mod video_input;

use std::path::PathBuf;

use demitasse_runtime::{Arguments, Blob, Error, Registry, Result, Value, WorkspaceCall};
pub use load::read_saved_tensors;
pub use video_input::{FrameRequest, Video, VideoDecoder, install_video_decoder};

/// The text that follows a blob's name in the key of one of its chunks.
const CHUNK_SEPARATOR: &str = "#%";

/// The name under which a checkpoint holds the state of the random generators. To Caffe2 it is one more tensor.
const RANDOM_STATE: &str = "!!RANDOM_STATE";

#[derive(Arguments)]
struct Location {
    /// Whether a path is used as it is. If not, it starts at the workspace's root folder.
    #[default(false)]
    absolute_path: bool,
}

impl Location {
    fn path(&self, call: &WorkspaceCall<'_>, name: &str) -> PathBuf {
        if self.absolute_path { name.into() } else { call.workspace.root_folder().join(name) }
    }
}

/// Converts a file's error. Programs written for Caffe2 expect an ordinary error from an operator, even when the system
/// refused.
fn file_error(error: demitasse_formats::Error) -> Error {
    let converted = Error::new(error.to_string());
    error.help.into_iter().fold(converted, Error::help)
}

/// The part of a name after the first occurrence of `prefix`, or the whole name if there is none.
fn strip<'a>(name: &'a str, prefix: &str) -> &'a str {
    name.split_once(prefix).map_or(name, |(_, rest)| rest)
}

fn feed_all(blobs: &[Blob], values: impl IntoIterator<Item = impl Into<Value>>) -> Result<()> {
    blobs.iter().zip(values).try_for_each(|(blob, value)| blob.feed_value(value.into()))
}

pub(crate) fn register(ops: &Registry) {
    image_input::register(ops);
    load::register(ops);
    queue::register(ops);
    reader::register(ops);
    rebatching::register(ops);
    save::register(ops);
    text_file::register(ops);
    video_input::register(ops);
}
