//! The generators of operators that have a `random_seed`, and their state in a checkpoint.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};

use demitasse_proto::{OperatorDef, string_from_bytes, string_to_bytes};
use demitasse_tensor::{ByteString, Tensor};
use parking_lot::Mutex;
use rand::SeedableRng;
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::{Error, Result};

/// The generators of a workspace and its children.
///
/// Each seeded operator has a stream, from which each of its runs takes a generator. A stream's key describes the
/// operator, so that the same net in another process finds it again. Operators with equal keys are told apart by the
/// order of their first runs.
#[derive(Default)]
pub struct Generators(Mutex<BTreeMap<String, Vec<Stream>>>);

struct Stream {
    /// The key's allocation in the operator that draws from it, or `None` if it was restored and has not been used yet.
    owner: Option<Weak<str>>,
    runs: u32,
    /// The source of the runs' generators. It is worked out from the seed and `runs` when it is first needed.
    source: Option<Xoshiro256PlusPlus>,
}

impl Stream {
    fn is_orphaned(&self) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.strong_count() == 0)
    }

    fn is_owned_by(&self, key: &Arc<str>) -> bool {
        self.owner.as_ref().is_some_and(|owner| std::ptr::addr_eq(owner.as_ptr(), Arc::as_ptr(key)))
    }

    fn next(&mut self, seed: u32) -> Xoshiro256PlusPlus {
        let source = self.source.get_or_insert_with(|| {
            let mut source = Xoshiro256PlusPlus::seed_from_u64(seed.into());
            for _ in 0..self.runs {
                Xoshiro256PlusPlus::from_rng(&mut source);
            }
            source
        });
        self.runs = self.runs.wrapping_add(1);
        Xoshiro256PlusPlus::from_rng(source)
    }
}

impl Generators {
    /// The state of all streams as a vector of strings, each a count of runs and a key. `None` if there is no stream.
    pub fn save(&self) -> Option<Tensor> {
        let mut lines = Vec::<ByteString>::new();
        for (key, streams) in self.0.lock().iter() {
            for stream in streams.iter().filter(|stream| !stream.is_orphaned()) {
                lines.push(string_to_bytes(&format!("{} {key}", stream.runs)).into());
            }
        }
        (!lines.is_empty()).then(|| Tensor::vector(&lines))
    }

    /// Goes back to a state that [`Self::save`] has returned. Nets may be created before or after.
    pub fn restore(&self, state: &Tensor) -> Result<()> {
        let mut restored = BTreeMap::<String, Vec<Stream>>::new();
        for line in state.as_slice::<ByteString>()? {
            let line = string_from_bytes(line);
            let damaged = || Error::new(format!("{line:?} is not the state of a random generator"));
            let (runs, key) = line.split_once(' ').ok_or_else(damaged)?;
            let runs = runs.parse().map_err(|_| damaged())?;
            restored.entry(key.into()).or_default().push(Stream { owner: None, runs, source: None });
        }
        *self.0.lock() = restored;
        Ok(())
    }

    fn next(&self, key: &Arc<str>, seed: u32) -> Xoshiro256PlusPlus {
        let mut all = self.0.lock();
        let own = all.get_mut(&**key).and_then(|streams| streams.iter_mut().find(|stream| stream.is_owned_by(key)));
        if let Some(stream) = own {
            return stream.next(seed);
        }
        let streams = all.entry(key.to_string()).or_default();
        streams.retain(|stream| !stream.is_orphaned());
        let position = streams.iter().position(|stream| stream.owner.is_none()).unwrap_or(streams.len());
        if position == streams.len() {
            streams.push(Stream { owner: None, runs: 0, source: None });
        }
        streams[position].owner = Some(Arc::downgrade(key));
        streams[position].next(seed)
    }
}

/// An operator's link to its stream, which is looked up on the first run.
#[derive(Default)]
pub(crate) struct OperatorRandomness {
    /// The generators of the operator's workspace. An operator outside a workspace makes its own.
    generators: OnceLock<Arc<Generators>>,
    key: OnceLock<Arc<str>>,
}

impl OperatorRandomness {
    pub fn use_generators(&self, generators: &Arc<Generators>) {
        self.generators.get_or_init(|| generators.clone());
    }

    /// The generator for one run of the operator, which stands at `index` in its net.
    pub fn next(&self, definition: &OperatorDef, index: Option<usize>) -> Xoshiro256PlusPlus {
        let Some(seed) = definition.device_option.as_ref().and_then(|device| device.random_seed) else {
            // Each run draws afresh, so that forked processes do not repeat each other.
            return Xoshiro256PlusPlus::from_os_rng();
        };
        let key = self.key.get_or_init(|| {
            let outputs = definition.output.join(",");
            format!("{seed} {} {} {outputs}", index.unwrap_or_default(), definition.kind()).into()
        });
        self.generators.get_or_init(Arc::default).next(key, seed)
    }
}
