//! Converting elements to another type.

use crate::{DType, Device, Number, Result, Tensor, TensorError, by_number};

/// Values pass through `f64` or `i64` a block at a time, so the code grows with the number of types, not its square.
const BLOCK: usize = 256;

impl Tensor {
    /// The values converted to `dtype`, as C would convert them.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype {
            return Ok(self.clone());
        }
        let mut target = Self::empty(self.device(), dtype, &self.shape)?;
        match self.device() {
            Device::Cuda(_) => crate::device::accelerator()?.copy(&target, self)?,
            Device::Cpu => target.convert_from(&self.contiguous()?)?,
        }
        Ok(target)
    }

    /// Overwrites the values with those of a contiguous tensor of the same length and any type of number.
    #[doc(hidden)]
    pub fn convert_from(&mut self, source: &Self) -> Result<()> {
        if self.len != source.len {
            return Err(TensorError::Length { found: source.len, wanted: self.len, shape: self.shape.to_vec() });
        }
        let found = source.dtype;
        let wanted = self.dtype;
        let refusal = || Err(TensorError::DType { found, wanted });
        let mut floats = [0f64; BLOCK];
        let mut integers = [0i64; BLOCK];
        let through_floats = found.is_float() || (found == DType::U64 && wanted.is_float());
        for start in (0..self.len).step_by(BLOCK) {
            let block = start..self.len.min(start + BLOCK);
            by_number!(found, T => {
                let values = &source.as_slice::<T>()?[block.clone()];
                if through_floats {
                    floats.iter_mut().zip(values).for_each(|(wide, value)| *wide = Number::to_f64(*value));
                } else {
                    integers.iter_mut().zip(values).for_each(|(wide, value)| *wide = value.to_i64());
                }
            }, else return refusal());
            by_number!(wanted, T => {
                let values = &mut self.as_mut_slice::<T>()?[block];
                if through_floats {
                    values.iter_mut().zip(&floats).for_each(|(value, wide)| *value = Number::from_f64(*wide));
                } else {
                    values.iter_mut().zip(&integers).for_each(|(value, wide)| *value = T::from_i64(*wide));
                }
            }, else return refusal());
        }
        Ok(())
    }

    /// The values of a tensor of numbers, each converted to `f64`.
    pub fn to_f64s(&self) -> Result<Vec<f64>> {
        self.cast(DType::F64)?.to_vec()
    }
}
