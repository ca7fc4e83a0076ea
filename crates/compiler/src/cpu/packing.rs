//! Packs the weights of convolutions, and keeps them so that plans for other shapes can share them.

use std::collections::HashMap;
use std::sync::Arc;

use demitasse_ir::ValueId;
use demitasse_kernels::{PackedConv, Precision, WeightStore};
use demitasse_runtime::Result;
use demitasse_tensor::sharing::{Version, version};
use parking_lot::Mutex;

use super::steps::{Action, Conv, Schedule};

/// Weights in a kernel's format, and what they were made from.
struct Entry {
    version: Option<Version>,
    scale: Option<Vec<f32>>,
    packed: Arc<PackedConv>,
}

pub(super) struct PackedWeights {
    store: WeightStore,
    /// A convolution has several entries if images of other sizes want another algorithm.
    entries: Mutex<HashMap<ValueId, Vec<Entry>>>,
}

impl PackedWeights {
    pub fn new(precision: Precision) -> Self {
        Self { store: WeightStore::new(precision), entries: Mutex::default() }
    }

    /// Gives each convolution its packed weights. The scale of its epilogue goes into them.
    pub fn pack_all(&self, schedule: &mut Schedule) -> Result<()> {
        for position in 0..schedule.steps.len() {
            let batch = schedule.batch(&schedule.steps[position]);
            if let Action::Conv(conv, epilogue) = &mut schedule.steps[position].action {
                conv.packed = Some(self.pack(conv, batch, epilogue.scale.take())?);
            }
        }
        Ok(())
    }

    fn pack(&self, conv: &Conv, batch: usize, scale: Option<Vec<f32>>) -> Result<Arc<PackedConv>> {
        let Conv { filter, ref window, transposed, .. } = *conv;
        let version = version(&conv.weights);
        let mut all = self.entries.lock();
        let entries = all.entry(conv.key).or_default();
        entries.retain(|entry| version.is_some() && entry.version == version && entry.scale == scale);
        if let Some(entry) = entries.iter().find(|entry| entry.packed.fits(filter, window, batch)) {
            return Ok(entry.packed.clone());
        }
        let weights = conv.weights.as_slice()?;
        let packed =
            Arc::new(PackedConv::stored(filter, window, (batch, transposed), weights, scale.as_deref(), &self.store));
        entries.push(Entry { version, scale, packed: packed.clone() });
        Ok(packed)
    }
}
