//! Reading blobs from a database.

use std::collections::{BTreeMap, HashSet};

use demitasse_formats::database::Cursor;
use demitasse_proto::{BlobProto, Message, string_from_bytes};
use demitasse_runtime::saved::{self, Chunks};
use demitasse_runtime::{Arguments, Error, Registry, Result, Value, WorkspaceCall, ensure, fail, interrupt};
use demitasse_tensor::{Bool, Tensor};

use super::reader::Reader;
use super::{CHUNK_SEPARATOR, Location, RANDOM_STATE, file_error, strip};
use crate::support::roles::DeclareRoles;

type Blobs = BTreeMap<String, Value>;

/// Adds the blobs of one database for which `rename` has a name, and which `accepts` lets through.
fn collect(
    blobs: &mut Blobs,
    mut cursor: Cursor,
    mut rename: impl FnMut(&str) -> Option<String>,
    accepts: fn(&BlobProto) -> bool,
) -> Result<()> {
    let path = cursor.path().to_owned();
    let interrupt = interrupt::current();
    let mut unfinished = BTreeMap::<String, Chunks>::new();
    let place = |name: &str| format!("{}: the blob {name:?}", path.display());
    let mut is_empty = true;
    while let Some(key) = cursor.advance().map_err(file_error)? {
        interrupt.check()?;
        is_empty = false;
        let key = string_from_bytes(&key);
        let Some(name) = rename(key.split_once(CHUNK_SEPARATOR).map_or(&key, |(name, _)| name)) else { continue };
        ensure!(!blobs.contains_key(&name), "{} was read before, from this database or another", place(&name));
        let bytes = cursor.value().map_err(file_error)?;
        let mut decode = || -> Result<Option<Value>> {
            let mut proto = BlobProto::decode(&bytes)?;
            let is_tensor = saved::is_tensor(&proto);
            match proto.tensor.take_if(|_| is_tensor) {
                Some(chunk) => Ok(unfinished.entry(name.clone()).or_default().add(chunk)?.map(Value::from)),
                None => accepts(&proto).then(|| saved::value_from_proto(crate::registry(), proto)).transpose(),
            }
        };
        if let Some(value) = decode().map_err(|error| error.within(place(&name)))? {
            unfinished.remove(&name);
            blobs.insert(name, value);
        }
    }
    if is_empty {
        return Err(Error::new(format!("{}: the database is empty, but saved blobs are wanted", path.display()))
            .help("the program that wrote it may have been stopped; use an earlier checkpoint"));
    }
    match unfinished.first_key_value().map(|(name, chunks)| (name, chunks.progress())) {
        Some((name, (found, total))) => fail!("{} declares {total} elements, but its chunks hold {found}", place(name)),
        None => Ok(()),
    }
}

/// The tensors in a database that `Save` wrote. Its other blobs are passed over, so no other file is opened.
pub fn read_saved_tensors(database: Cursor) -> Result<Vec<(String, Tensor)>> {
    let mut blobs = Blobs::new();
    collect(&mut blobs, database, |name| (name != RANDOM_STATE).then(|| name.into()), |proto| proto.r#type.is_none())?;
    Ok(blobs.into_iter().filter_map(|(name, value)| Some((name, value.as_tensor()?.clone()))).collect())
}

#[derive(Arguments)]
struct Load {
    db: Option<String>,
    dbs: Vec<String>,
    #[flatten]
    location: Location,
    #[default("")]
    add_prefix: String,
    #[default("")]
    strip_prefix: String,
    #[default(false)]
    load_all: bool,
    #[default(false)]
    allow_incomplete: bool,
    source_blob_names: Vec<String>,
    /// Whether to restore the random generators, if a database holds them. By default `load_all` decides.
    random_state: Option<bool>,
}

impl Load {
    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        let names = if self.source_blob_names.is_empty() { &call.definition.output } else { &self.source_blob_names };
        let outputs = call.outputs.len();
        ensure!(names.len() == outputs, "there are {} source_blob_names for {outputs} outputs", names.len());
        ensure!(self.source_blob_names.is_empty() || !self.load_all, "load_all cannot be given with source_blob_names");
        let mut wanted = HashSet::new();
        if let Some(name) = names.iter().find(|&name| !wanted.insert(name)) {
            fail!("{name:?} is asked for twice");
        }
        let paths = match (call.inputs.len(), &self.db) {
            (0, _) if !self.dbs.is_empty() => self.dbs.iter().map(|db| self.location.path(call, db)).collect(),
            (0, Some(db)) => vec![self.location.path(call, db)],
            (0, None) => fail!("it needs a reader as its input, or the argument \"db\" or \"dbs\""),
            (count, _) => (0..count).map(|input| call.object::<Reader>(input)?.path()).collect::<Result<_>>()?,
        };

        // No blob changes until all have been read, so a damaged file leaves the workspace as it was.
        let (mut blobs, mut stored) = (Blobs::new(), HashSet::new());
        for path in &paths {
            // Of several checkpoints, the first that has generators gives them.
            let is_random_state_wanted =
                self.random_state.unwrap_or(self.load_all) && !blobs.contains_key(RANDOM_STATE);
            let rename = |name: &str| {
                if name == RANDOM_STATE {
                    return is_random_state_wanted.then(|| name.into());
                }
                let name = format!("{}{}", self.add_prefix, strip(name, &self.strip_prefix));
                stored.insert(name.clone());
                (self.load_all || wanted.contains(&name)).then_some(name)
            };
            collect(&mut blobs, Cursor::open(path).map_err(file_error)?, rename, |_| true)?;
        }
        if let Some(name) = names.iter().find(|&name| !self.allow_incomplete && !blobs.contains_key(name)) {
            return Err(Error::new(format!("there is no blob {name:?} in {paths:?}")).suggest(name, stored));
        }
        if let Some(state) = blobs.remove(RANDOM_STATE) {
            call.workspace.generators().restore(state.tensor(RANDOM_STATE)?)?;
        }
        for (name, output) in names.iter().zip(call.outputs) {
            blobs.remove(name).map_or(Ok(()), |value| output.feed_value(value))?;
        }
        blobs.into_iter().try_for_each(|(name, value)| call.workspace.create_blob(&name).feed_value(value))
    }
}

#[derive(Arguments)]
struct DBExists {
    db_name: String,
    #[flatten]
    location: Location,
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Load>("Reads its outputs, or with `load_all` every blob, from databases that `Save` wrote.")
        .inputs("readers?...")
        .outputs("blobs?...")
        .needs_trust()
        .no_gradient()
        .whole_workspace_if(|op| op.load_all)
        .run_in_workspace(Load::run);

    ops.declare::<DBExists>("Whether a database can be opened.")
        .inputs("")
        .outputs("exists")
        .needs_trust()
        .run_in_workspace(|op, call| {
            let exists = Cursor::open(&op.location.path(call, &op.db_name)).is_ok();
            call.outputs[0].feed(Tensor::scalar(Bool::from(exists)))
        });
}
