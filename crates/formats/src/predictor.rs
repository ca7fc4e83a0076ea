//! The databases that `predictor_exporter` writes: a model's nets, and then its weights.

use demitasse_proto::{BlobProto, Message, MetaNetDef, NetDef};

use crate::database::Cursor;
use crate::{Error, ModelFile, NetFile, NetFiles, Result};

const NETS_KEY: &[u8] = b"!!META_NET_DEF";
const READER_BLOB: &str = "!!PREDICTOR_DBREADER";

/// The model in a database, or `None` if it holds other things.
pub(crate) fn read(database: &ModelFile) -> Result<Option<NetFiles>> {
    let path = &database.path;
    let mut cursor = Cursor::untrusted(database)?;
    // The nets are saved first, and their key sorts first.
    if cursor.advance()?.as_deref() != Some(NETS_KEY) {
        return Ok(None);
    }
    let meta = BlobProto::decode(&cursor.value()?)
        .and_then(|blob| MetaNetDef::decode(&blob.content.unwrap_or_default()))
        .map_err(|problem| Error::new(path, problem))?;
    // A model that was exported with a name has it after each key.
    let nets = |role: &str| {
        let entries = meta.nets.iter().filter(|entry| entry.key.as_ref().is_some_and(|key| key.starts_with(role)));
        entries.filter_map(|entry| entry.value.as_ref()).collect::<Vec<_>>()
    };
    let [predict] = nets("PREDICT_NET_TYPE")[..] else {
        let count = nets("PREDICT_NET_TYPE").len();
        return Err(Error::new(path, format!("it holds {count} predict nets, but one is wanted")));
    };
    let inits = ["GLOBAL_INIT_NET_TYPE", "PREDICT_INIT_NET_TYPE"].into_iter().flat_map(nets);
    // The weights are read as from any file of weights, so the model needs no trust to load itself.
    let operators = inits.flat_map(|net| &net.op).filter(|operator| operator.input != [READER_BLOB]);
    let init = NetDef { op: operators.cloned().collect(), ..NetDef::default() };
    let file = |net: &NetDef| NetFile { path: path.into(), bytes: net.encode().into() };
    Ok(Some(NetFiles { init: Some(file(&init)), predict: file(predict), weights: Some(database.clone()) }))
}
