//! Getting data into and out of a workspace: databases, checkpoints and queues.

mod augment;
mod image_input;
mod load;
mod queue;
mod reader;
mod rebatching;
mod save;
mod text_file;

use std::path::PathBuf;
use std::sync::OnceLock;

use demitasse_runtime::{Arguments, Blob, Error, Registry, Result, Value, WorkspaceCall};
pub use load::read_saved_tensors;
use parking_lot::Mutex;
use rand::SeedableRng;
use rand::rngs::SmallRng;

/// What ends a blob's name in the key of one of its chunks.
const CHUNK_SEPARATOR: &str = "#%";

#[derive(Arguments)]
struct Location {
    /// Otherwise a relative path starts at the workspace's root folder.
    #[default(false)]
    absolute_path: bool,
}

impl Location {
    fn path(&self, call: &WorkspaceCall<'_>, name: &str) -> PathBuf {
        if self.absolute_path { name.into() } else { call.workspace.root_folder().join(name) }
    }
}

/// The random numbers of an operator that runs in a workspace.
#[derive(Default)]
struct Generators(OnceLock<Mutex<SmallRng>>);

impl Generators {
    /// One for this run. With `random_seed` in the device option, the runs of a net repeat exactly.
    fn next(&self, call: &WorkspaceCall<'_>) -> SmallRng {
        let seed = call.definition.device_option.as_ref().and_then(|device| device.random_seed);
        let Some(seed) = seed else { return SmallRng::from_os_rng() };
        SmallRng::from_rng(&mut *self.0.get_or_init(|| SmallRng::seed_from_u64(seed.into()).into()).lock())
    }
}

/// Programs written for Caffe2 expect an ordinary error from an operator, even when the system refused.
fn file_error(error: demitasse_formats::Error) -> Error {
    let converted = Error::new(error.to_string());
    error.help.into_iter().fold(converted, Error::help)
}

/// What follows the first `prefix` in a name, wherever that stands.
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
}
