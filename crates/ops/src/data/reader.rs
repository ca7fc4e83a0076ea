//! Going round and round the records of a database, and making batches of them.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use demitasse_formats::database::Cursor;
use demitasse_proto::{BlobProto, DBReaderProto, Message, TensorProtos, string_from_bytes, string_to_bytes};
use demitasse_runtime::saved::{self, PlainString};
use demitasse_runtime::{Arguments, Error, Object, Registry, Result, Value, WorkspaceCall, ensure, fail};
use demitasse_tensor::{ByteString, Tensor};
use parking_lot::Mutex;

use super::queue::{BlobsQueue, Patience};
use super::{feed_all, file_error};
use crate::support::rows::stack;

const SAVED_READER: &str = "DBReader";

#[derive(Arguments, Clone)]
pub(super) struct CreateDB {
    #[default("")]
    db: String,
    /// The kind of database. It is only saved for Caffe2 to read, since we recognise a database by its content.
    #[default("leveldb")]
    db_type: String,
    #[default(1)]
    num_shards: usize,
    #[default(0)]
    shard_id: usize,
}

/// A position in a database, of which every `num_shards`th record is read.
pub(super) struct Shard {
    source: CreateDB,
    cursor: Cursor,
    /// The key of the record to be read next, and its number.
    next: Option<Vec<u8>>,
    position: usize,
}

impl Shard {
    fn open(source: CreateDB) -> Result<Self> {
        let CreateDB { db, num_shards, shard_id, .. } = &source;
        ensure!(!db.is_empty(), "the argument \"db\" is missing; it must be the path of a database");
        ensure!(shard_id < num_shards, "shard_id is {shard_id}, but must be below num_shards, {num_shards}");
        let mut shard =
            Self { cursor: Cursor::open(db.as_ref()).map_err(file_error)?, source, next: None, position: 0 };
        shard.restart()?;
        Ok(shard)
    }

    fn restart(&mut self) -> Result<()> {
        self.cursor.rewind();
        self.next = self.cursor.advance().map_err(file_error)?;
        self.position = 0;
        self.skip(self.source.shard_id)
    }

    fn skip(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            if self.next.is_none() {
                break;
            }
            self.next = self.cursor.advance().map_err(file_error)?;
            self.position += 1;
        }
        Ok(())
    }

    fn read(&mut self) -> Result<Record> {
        let Some(key) = &self.next else {
            fail!("{}: there is no record for the shard {}", self.source.db, self.source.shard_id);
        };
        let place = format!("{}: the record {:?}", self.source.db, string_from_bytes(key));
        let value = self.cursor.value().map_err(file_error)?;
        self.skip(self.source.num_shards)?;
        if self.next.is_none() {
            self.restart()?;
        }
        Ok(Record { place, value })
    }

    fn restore(blob: &BlobProto) -> Result<Self> {
        let saved = DBReaderProto::decode(blob.content.as_deref().unwrap_or_default())?;
        let count = |number: Option<i64>, default| number.and_then(|number| number.try_into().ok()).unwrap_or(default);
        let mut shard = Self::open(CreateDB {
            db: saved.source.unwrap_or_default(),
            db_type: saved.db_type.unwrap_or_default(),
            num_shards: count(saved.num_shards, 1),
            shard_id: count(saved.shard_id, 0),
        })?;
        match saved.key.as_deref().map(string_to_bytes) {
            Some(key) => {
                while shard.next.as_ref().is_some_and(|next| **next < *key) {
                    shard.skip(1)?;
                }
            }
            None => shard.skip(count(saved.position, 0).saturating_sub(shard.position))?,
        }
        if shard.next.is_none() {
            shard.restart()?;
        }
        Ok(shard)
    }
}

pub(super) struct Record {
    /// A description of the record, for an error.
    pub place: String,
    pub value: Vec<u8>,
}

#[derive(Arguments, Clone)]
pub(super) struct CreateBlobsQueueDB {
    #[default(0)]
    value_blob_index: usize,
    #[flatten]
    patience: Patience,
}

/// A source of records that many operators can share.
pub(super) enum Reader {
    Database(Box<Mutex<Shard>>),
    Queue(Arc<BlobsQueue>, CreateBlobsQueueDB),
}

impl Object for Reader {
    fn description(&self) -> &'static str {
        "a database reader"
    }

    fn save(&self) -> Result<BlobProto> {
        let Self::Database(shard) = self else { fail!("the reader of a queue cannot be saved") };
        let Shard { source, cursor, next, position } = &*shard.lock();
        let saved = DBReaderProto {
            source: Some(source.db.clone()),
            db_type: Some(source.db_type.clone()),
            key: if cursor.is_sorted() { next.as_ref().map(|key| string_from_bytes(key)) } else { None },
            position: Some(*position as i64),
            num_shards: Some(source.num_shards as i64),
            shard_id: Some(source.shard_id as i64),
            ..DBReaderProto::default()
        };
        Ok(BlobProto { content: Some(saved.encode()), ..saved::blob_proto(SAVED_READER) })
    }
}

impl From<Shard> for Reader {
    fn from(shard: Shard) -> Self {
        Self::Database(Box::new(shard.into()))
    }
}

impl Reader {
    pub fn path(&self) -> Result<PathBuf> {
        match self {
            Self::Database(shard) => Ok(shard.lock().cursor.path().into()),
            Self::Queue(..) => fail!("blobs cannot be loaded from the reader of a queue"),
        }
    }

    fn read(&self) -> Result<Record> {
        let (queue, options) = match self {
            Self::Database(shard) => return shard.lock().read(),
            Self::Queue(queue, options) => (queue, options),
        };
        let blobs = queue.pop(options.patience)?.ok_or_else(|| Error::new("the reader's queue is closed and empty"))?;
        let blob = blobs.get(options.value_blob_index).unwrap_or(&Value::Empty);
        let value = match (blob.as_object::<PlainString>(), blob.as_tensor().map(Tensor::as_slice::<ByteString>)) {
            (Some(string), _) => string.0.clone(),
            (_, Some(Ok([string, ..]))) => string.clone(),
            _ => fail!("blob {} of the queue holds {blob}, but a string is wanted", options.value_blob_index),
        };
        Ok(Record { place: "a record of the queue".into(), value })
    }
}

/// The records of an operator: those of its input, or in old nets those of the database that it names itself.
#[derive(Arguments)]
pub(super) struct Records {
    #[flatten]
    source: CreateDB,
    #[state]
    own: OnceLock<Arc<Reader>>,
}

impl Records {
    pub fn take(&self, call: &WorkspaceCall<'_>, count: usize) -> Result<Vec<Record>> {
        let reader = match self.own.get() {
            _ if !call.inputs.is_empty() => call.object::<Reader>(0)?,
            Some(reader) => reader.clone(),
            None => {
                let opened = Arc::new(Shard::open(self.source.clone())?.into());
                self.own.get_or_init(|| opened).clone()
            }
        };
        let interrupt = demitasse_runtime::interrupt::current();
        (0..count).map(|_| interrupt.check().and_then(|()| reader.read())).collect()
    }
}

#[derive(Arguments)]
struct TensorProtosDBInput {
    /// The number of records in a batch. Zero gives one record, with no axis for the batch.
    #[default(0)]
    batch_size: usize,
    #[flatten]
    records: Records,
}

impl TensorProtosDBInput {
    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        let mut columns = vec![Vec::new(); call.outputs.len()];
        for Record { place, value } in self.records.take(call, self.batch_size.max(1))? {
            let protos = TensorProtos::decode(&value).map_err(|error| Error::from(error).within(&place))?.protos;
            let (found, wanted) = (protos.len(), columns.len());
            ensure!(found == wanted, "{place} holds {found} tensors, but there are {wanted} outputs");
            for (column, proto) in columns.iter_mut().zip(&protos) {
                column.push(saved::tensor_from_proto(proto).map_err(|error| error.within(&place))?);
            }
        }
        let batches = columns.into_iter().map(|mut column| match self.batch_size {
            0 => Ok(column.remove(0)),
            _ => stack(&column),
        });
        feed_all(call.outputs, batches.collect::<Result<Vec<_>>>()?)
    }
}

pub(super) fn register(ops: &Registry) {
    ops.restore_with(SAVED_READER, |blob| Ok(Arc::new(Reader::from(Shard::restore(blob)?))));

    ops.declare::<CreateDB>("A reader that goes round a database, or round every `num_shards`th of its records.")
        .inputs("")
        .outputs("reader")
        .impure()
        .needs_trust()
        .no_gradient()
        .run(|op, call| call.output_object(0, Reader::from(Shard::open(op.clone())?)));

    ops.declare::<CreateBlobsQueueDB>("A reader whose records are the strings that pass through a queue.")
        .inputs("queue")
        .outputs("reader")
        .impure()
        .run(|op, call| call.output_object(0, Reader::Queue(call.object(0)?, op.clone())));

    ops.declare::<TensorProtosDBInput>(
        "The next batch of records, each a `TensorProtos` with a tensor for each output.",
    )
    .inputs("reader?")
    .outputs("batches...")
    .needs_trust()
    .no_gradient()
    .run_in_workspace(TensorProtosDBInput::run);
}
