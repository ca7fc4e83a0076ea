//! Indexes, which number the keys that they meet, and maps between integers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use demitasse_proto::{BlobProto, Message, TensorProto, TensorProtos};
use demitasse_runtime::{Arguments, Call, Declare, Object, Registry, Result, ensure, fail, saved};
use demitasse_tensor::{ByteString, DType, Tensor};
use parking_lot::Mutex;

const SAVED_INDEX: &str = "std::unique_ptr<caffe2::IndexBase>";

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Number(i64),
    Text(ByteString),
}

/// The numbers that an index has given to keys. They start at 1, since 0 stands for an unknown key.
struct Numbering {
    dtype: DType,
    limit: usize,
    is_frozen: bool,
    numbers: HashMap<Key, usize>,
}

struct Index(Mutex<Numbering>);

impl Numbering {
    fn keys_of(&self, keys: &Tensor) -> Result<Vec<Key>> {
        ensure!(keys.dtype() == self.dtype, "the keys are {keys}, but the index holds {}", self.dtype);
        Ok(match self.dtype {
            DType::String => keys.to_vec()?.into_iter().map(Key::Text).collect(),
            _ => keys.cast(DType::I64)?.to_vec()?.into_iter().map(Key::Number).collect(),
        })
    }

    fn number(&mut self, key: Key) -> Result<i64> {
        let next = self.numbers.len() + 1;
        match self.numbers.get(&key) {
            Some(&number) => Ok(number as i64),
            None if self.is_frozen => Ok(0),
            None if next >= self.limit => fail!("the index is full: max_elements is {}", self.limit),
            None => Ok(*self.numbers.entry(key).or_insert(next) as i64),
        }
    }

    fn load(&mut self, keys: &[Key]) -> Result<()> {
        ensure!(keys.len() <= self.limit, "there are {} keys, but max_elements is {}", keys.len(), self.limit);
        let numbers: HashMap<_, _> = keys.iter().cloned().zip(1..).collect();
        ensure!(numbers.len() == keys.len(), "{} of the keys are repeats", keys.len() - numbers.len());
        self.numbers = numbers;
        Ok(())
    }

    fn store(&self) -> Result<Tensor> {
        let count = self.numbers.len();
        let mut keys = Tensor::zeros(if self.dtype == DType::String { DType::String } else { DType::I64 }, &[count])?;
        for (key, number) in &self.numbers {
            match key {
                Key::Number(key) => keys.as_mut_slice()?[number - 1] = *key,
                Key::Text(key) => keys.as_mut_slice()?[number - 1] = key.clone(),
            }
        }
        Ok(keys.cast(self.dtype)?)
    }
}

impl Object for Index {
    fn description(&self) -> &'static str {
        "an index"
    }

    fn save(&self) -> Result<BlobProto> {
        let index = self.0.lock();
        let content = format!("{} {}", index.limit, u8::from(index.is_frozen)).into_bytes();
        let keys = saved::tensor_to_proto(&index.store()?)?;
        Ok(BlobProto { tensor: Some(keys), content: Some(content), ..saved::blob_proto(SAVED_INDEX) })
    }
}

fn restore_index(blob: &BlobProto) -> Result<Arc<dyn Object>> {
    let content = String::from_utf8_lossy(blob.content.as_deref().unwrap_or_default());
    let settings = content.split_once(' ').and_then(|(limit, is_frozen)| Some((limit.parse().ok()?, is_frozen == "1")));
    let (Some((limit, is_frozen)), Some(keys)) = (settings, &blob.tensor) else {
        fail!("the saved index is not whole")
    };
    let keys = saved::tensor_from_proto(keys)?;
    let mut index = Numbering { dtype: keys.dtype(), limit, is_frozen, numbers: HashMap::new() };
    index.load(&index.keys_of(&keys)?)?;
    Ok(Arc::new(Index(index.into())))
}

#[derive(Arguments)]
struct IndexCreate {
    /// The largest size of the index, counting the number 0.
    #[default(i32::MAX as usize)]
    max_elements: usize,
}

#[derive(Arguments)]
struct IndexLoad {
    #[default(false)]
    skip_first_entry: bool,
}

fn on_index<'r, A: Arguments>(
    ops: &'r Registry,
    name: &str,
    doc: &'static str,
    work: fn(&A, &Call<'_>, &mut Numbering) -> Result<()>,
) -> Declare<'r, A> {
    let run = move |op: &A, call: &Call<'_>| work(op, call, &mut call.object::<Index>(0)?.0.lock());
    ops.declare_as::<A>(name, doc).inputs("index").impure().no_gradient().run(run)
}

#[derive(Arguments, Clone, Copy)]
struct MapTypes {
    #[default(DType::I32)]
    key_dtype: DType,
    #[default(DType::I32)]
    value_dtype: DType,
}

impl MapTypes {
    fn saved_as(self) -> String {
        format!("(std::unordered_map<{}_t, {}_t>)", self.key_dtype, self.value_dtype)
    }
}

pub(crate) struct Map {
    types: MapTypes,
    pub(crate) entries: Mutex<BTreeMap<i64, i64>>,
}

impl Map {
    fn new(keys: &Tensor, values: &Tensor) -> Result<Self> {
        let fits = [keys, values].iter().all(|tensor| matches!(tensor.dtype(), DType::I32 | DType::I64));
        ensure!(
            fits && keys.len() == values.len(),
            "the keys are {keys} and the values {values}, but as many int32 or int64 of each are wanted"
        );
        let types = MapTypes { key_dtype: keys.dtype(), value_dtype: values.dtype() };
        let keys = keys.cast(DType::I64)?.to_vec()?;
        let values = values.cast(DType::I64)?.to_vec()?;
        // Of a key's values, the first is kept.
        Ok(Self { types, entries: Mutex::new(keys.into_iter().zip(values).rev().collect()) })
    }

    fn columns(&self) -> Result<[Tensor; 2]> {
        let (keys, values): (Vec<i64>, Vec<i64>) = self.entries.lock().iter().unzip();
        Ok([Tensor::vector(&keys).cast(self.types.key_dtype)?, Tensor::vector(&values).cast(self.types.value_dtype)?])
    }
}

impl Object for Map {
    fn description(&self) -> &'static str {
        "a map"
    }

    fn save(&self) -> Result<BlobProto> {
        let protos = self.columns()?.iter().map(saved::tensor_to_proto).collect::<Result<Vec<TensorProto>>>()?;
        let content = TensorProtos { protos, ..TensorProtos::default() }.encode();
        Ok(BlobProto { content: Some(content), ..saved::blob_proto(&self.types.saved_as()) })
    }
}

fn restore_map(blob: &BlobProto) -> Result<Arc<dyn Object>> {
    match &TensorProtos::decode(blob.content.as_deref().unwrap_or_default())?.protos[..] {
        [keys, values] => Ok(Arc::new(Map::new(&saved::tensor_from_proto(keys)?, &saved::tensor_from_proto(values)?)?)),
        _ => fail!("the saved map is not whole"),
    }
}

pub(super) fn register(ops: &Registry) {
    ops.restore_with(SAVED_INDEX, restore_index);
    for (kind, dtype) in [("Int", DType::I32), ("Long", DType::I64), ("String", DType::String)] {
        ops.declare_as::<IndexCreate>(
            format!("{kind}IndexCreate"),
            "An index, which numbers keys from 1 on as it meets them.",
        )
        .inputs("")
        .outputs("index")
        .impure()
        .no_gradient()
        .run(move |op, call| {
            let index = Numbering { dtype, limit: op.max_elements, is_frozen: false, numbers: HashMap::new() };
            call.output_object(0, Index(index.into()))
        });
    }
    on_index(
        ops,
        "IndexGet",
        "The number of each key. A new one is added, or gets 0 if the index is frozen.",
        |(), call, index| {
            let keys = index.keys_of(call.tensor(1)?)?;
            let mut numbers = call.output::<i64>(0, call.shape(1)?)?.iter_mut().zip(keys);
            numbers.try_for_each(|(slot, key)| index.number(key).map(|number| *slot = number))
        },
    )
    .inputs("index, keys")
    .shape(|(), facts| facts.set(0, DType::I64, facts.dims(1)?));
    on_index(ops, "IndexFreeze", "Stops an index from taking new keys.", |(), call, index| {
        index.is_frozen = true;
        call.pass_on(0, 0)
    })
    .outputs("index");
    on_index(ops, "IndexLoad", "Replaces the keys of an index.", |op: &IndexLoad, call, index| {
        let keys = index.keys_of(call.tensor(1)?)?;
        let Some(keys) = keys.get(usize::from(op.skip_first_entry)..) else { fail!("there is no first entry to skip") };
        index.load(keys).and_then(|()| call.pass_on(0, 0))
    })
    .inputs("index, keys")
    .outputs("index");
    on_index(ops, "IndexStore", "The keys of an index, in the order of their numbers.", |(), call, index| {
        Ok(call.output_value(0)?.make_tensor().copy_from(&index.store()?)?)
    });
    on_index(ops, "IndexSize", "The number that the next new key would get.", |(), call, index| {
        call.output_scalar(0, index.numbers.len() as i64 + 1)
    });

    for (key_dtype, value_dtype) in
        [DType::I32, DType::I64].into_iter().flat_map(|key| [(key, DType::I32), (key, DType::I64)])
    {
        ops.restore_with(MapTypes { key_dtype, value_dtype }.saved_as(), restore_map);
    }
    ops.declare_as::<MapTypes>("CreateMap", "An empty map between integers.").inputs("").outputs("map").impure().run(
        |op, call| {
            call.output_object(0, Map::new(&Tensor::zeros(op.key_dtype, &[0])?, &Tensor::zeros(op.value_dtype, &[0])?)?)
        },
    );
    ops.declare_as::<()>("KeyValueToMap", "A map from each key to its value.")
        .inputs("keys, values")
        .outputs("map")
        .impure()
        .run(|(), call| call.output_object(0, Map::new(call.tensor(0)?, call.tensor(1)?)?));
    ops.declare_as::<()>("MapToKeyValue", "The keys of a map in ascending order, and their values.")
        .inputs("map")
        .outputs("keys, values")
        .impure()
        .run(|(), call| {
            let columns = call.object::<Map>(0)?.columns()?;
            (0..2).try_for_each(|output| Ok(call.output_value(output)?.make_tensor().copy_from(&columns[output])?))
        });
}
