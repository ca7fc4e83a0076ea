//! Stores of keys and values, through which processes find each other.

use demitasse_runtime::{Arguments, Registry};

use super::{Collective, declare};

#[derive(Arguments)]
struct FileStore {
    /// A folder that all processes see.
    path: String,
    #[default(String::new())]
    prefix: String,
}

#[derive(Arguments)]
struct Key {
    /// The key, if it is not the blob's name.
    blob_name: Option<String>,
}

#[derive(Arguments)]
struct Counter {
    blob_name: String,
    #[default(1)]
    add_value: i64,
}

#[derive(Arguments)]
struct Keys {
    blob_names: Vec<String>,
}

pub(super) fn register(ops: &Registry) {
    let doc = "A store of keys and values that processes share through a folder.";
    declare::<FileStore>(ops, "FileStoreHandlerCreate", doc, |op| Collective::OpenStore {
        path: &op.path,
        prefix: &op.prefix,
    })
    .inputs("")
    .outputs("store")
    .needs_trust();

    let doc = "Puts a blob into a store.";
    declare::<Key>(ops, "StoreSet", doc, |op| Collective::StoreSet { key: op.blob_name.as_deref() })
        .inputs("store, X")
        .outputs("")
        .needs_trust();

    let doc = "Waits for a blob in a store, and reads it.";
    declare::<Key>(ops, "StoreGet", doc, |op| Collective::StoreGet { key: op.blob_name.as_deref() })
        .inputs("store")
        .needs_trust();

    let doc = "Adds to a counter in a store, and gives its new value.";
    declare::<Counter>(ops, "StoreAdd", doc, |op| Collective::StoreAdd { key: &op.blob_name, amount: op.add_value })
        .inputs("store")
        .needs_trust();

    let doc = "Waits until a store has all the keys.";
    declare::<Keys>(ops, "StoreWait", doc, |op| Collective::StoreWait { keys: &op.blob_names })
        .inputs("store, names?")
        .outputs("")
        .needs_trust();

    ops.leave_out(&["RedisStoreHandlerCreate"], "start the ranks with torchrun, or use FileStoreHandlerCreate");
}
