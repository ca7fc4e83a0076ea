//! The file in which an operator with `to_file` logs its input.

use std::fs::File;
use std::io::Write;

use demitasse_runtime::{Call, Error, Result};
use parking_lot::Mutex;

/// A file in the root folder, named after the operator's input. The first line replaces what the file held.
#[derive(Default)]
pub(crate) struct LogFile(Mutex<Option<File>>);

impl LogFile {
    pub(crate) fn write_line(&self, call: &Call<'_>, extension: &str, line: &str) -> Result<()> {
        let path = call.root_folder().join(format!("./{}.{extension}", call.name(0)));
        let failure = |error| Error::new(format!("{} cannot be written: {error}", path.display()));
        let mut slot = self.0.lock();
        let file = match &mut *slot {
            Some(file) => file,
            None => slot.insert(File::create(&path).map_err(failure)?),
        };
        file.write_all(format!("{line}\n").as_bytes()).map_err(failure)
    }
}
