//! Packs weights for the kernels, and keeps them so that plans for other shapes can share them.

use std::collections::HashMap;
use std::sync::Arc;

use demitasse_ir::ValueId;
use demitasse_kernels::{Matrix, PackedConv, PackedMatrix};
use demitasse_runtime::Result;
use demitasse_tensor::Tensor;
use demitasse_tensor::sharing::{Version, version};
use parking_lot::Mutex;

use super::steps::{Action, Conv, MatMul, Schedule, WeightFormat};

/// Weights in a kernel's format, and what they were made from.
struct Entry<P> {
    version: Option<Version>,
    scale: Option<Vec<f32>>,
    packed: Arc<P>,
}

/// The packed weights of each step. A convolution has several if images of other sizes want another algorithm.
struct Cache<P>(Mutex<HashMap<ValueId, Vec<Entry<P>>>>);

impl<P> Default for Cache<P> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<P> Cache<P> {
    fn get(
        &self,
        key: ValueId,
        weights: &Tensor,
        scale: Option<Vec<f32>>,
        fits: impl Fn(&P) -> bool,
        pack: impl FnOnce(&[f32], Option<&[f32]>) -> P,
    ) -> Result<Arc<P>> {
        let version = version(weights);
        let mut all = self.0.lock();
        let entries = all.entry(key).or_default();
        entries.retain(|entry| version.is_some() && entry.version == version && entry.scale == scale);
        if let Some(entry) = entries.iter().find(|entry| fits(&entry.packed)) {
            return Ok(entry.packed.clone());
        }
        let packed = Arc::new(pack(weights.as_slice()?, scale.as_deref()));
        entries.push(Entry { version, scale, packed: packed.clone() });
        Ok(packed)
    }
}

#[derive(Default)]
pub(super) struct PackedWeights {
    convolutions: Cache<PackedConv>,
    matrices: Cache<PackedMatrix>,
}

impl PackedWeights {
    /// Gives each step its packed weights. The scale of its epilogue goes into them.
    pub fn pack_all(&self, schedule: &mut Schedule) -> Result<()> {
        for position in 0..schedule.steps.len() {
            let batch = schedule.batch(&schedule.steps[position]);
            match &mut schedule.steps[position].action {
                Action::Conv(conv, epilogue) => conv.packed = Some(self.conv(conv, batch, epilogue.scale.take())?),
                Action::MatMul(product, epilogue) if matches!(product.format, WeightFormat::Panels(_)) => {
                    product.format = WeightFormat::Panels(Some(self.panels(product, epilogue.scale.take())?));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn conv(&self, conv: &Conv, batch: usize, scale: Option<Vec<f32>>) -> Result<Arc<PackedConv>> {
        let pack = if conv.transposed { PackedConv::transposed } else { PackedConv::new };
        self.convolutions.get(
            conv.key,
            &conv.weights,
            scale,
            |packed| packed.fits(conv.filter, &conv.window, batch),
            |weights, scale| pack(conv.filter, &conv.window, batch, weights, scale),
        )
    }

    fn panels(&self, product: &MatMul, scale: Option<Vec<f32>>) -> Result<Arc<PackedMatrix>> {
        let column_of = |index: usize| if product.transposed { index / product.depth } else { index % product.columns };
        let pack = |weights: &[f32], scale: Option<&[f32]>| {
            let Some(scale) = scale else { return PackedMatrix::new(product.matrix(weights)) };
            let scaled: Vec<_> = weights.iter().enumerate().map(|(index, w)| w * scale[column_of(index)]).collect();
            PackedMatrix::new(product.matrix(&scaled))
        };
        let fits = |packed: &PackedMatrix| packed.shape() == [product.depth, product.columns];
        self.matrices.get(product.key, &product.weights, scale, fits, pack)
    }
}

impl MatMul {
    /// Values in the order of its weights, as the right side of the product.
    pub fn matrix<'a>(&self, values: &'a [f32]) -> Matrix<'a> {
        if self.transposed {
            Matrix::new(values, self.columns, self.depth).transposed()
        } else {
            Matrix::new(values, self.depth, self.columns)
        }
    }
}
