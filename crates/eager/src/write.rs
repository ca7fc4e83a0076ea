//! Writing in place.
//!
//! Where gradients are involved, the new values are first computed apart, on the tape, and the variable then takes on
//! their history along with them.

use demitasse_runtime::{Error, Result, ensure};
use demitasse_tensor::{DType, Device, Tensor, by_size, sharing};

use crate::promotion::kind;
use crate::tape::is_recording;
use crate::{Binary, Index, Operand, Variable, aliasing};

impl Variable {
    /// Whether a write of `source` must go on the tape. Fails if the write is not allowed at all.
    fn records_write(&self, source: &Operand) -> Result<bool> {
        sharing::check_writable(&self.values())?;
        let brings_history = match source {
            Operand::Variable(source) if self.dtype().is_float() => source.edge()?.is_some(),
            _ => false,
        };
        let has_history = self.edge()?.is_some();
        if has_history && self.is_leaf() {
            return Err(
                Error::new("a leaf that requires grad cannot be changed in place").help("do it under no_grad()")
            );
        }
        if (has_history || brings_history) && self.is_view() {
            return Err(Error::unsupported("a view cannot be changed in place while gradients are recorded")
                .help("assign to the tensor that it is a view of, as in x[i] = x[i] + y, or use no_grad()"));
        }
        Ok(has_history || brings_history)
    }

    /// `source` in this variable's type, broadcast to `shape`.
    fn fitted(&self, source: &Operand, shape: &[usize]) -> Result<Self> {
        let source = source.to(self.dtype())?;
        let values = source.values();
        let (surplus, rest) = values.shape().split_at(values.rank().saturating_sub(shape.len()));
        let has_leading_ones = !surplus.is_empty() && surplus.iter().all(|&size| size == 1);
        if has_leading_ones { source.reshape(rest)?.expand(shape) } else { source.expand(shape) }
    }

    fn overwrite(&self, result: &Self) -> Result<()> {
        aliasing::assign(&self.values(), &result.values())?;
        if result.requires_grad() && is_recording() {
            self.take_history_of(result);
        }
        Ok(())
    }

    /// `self = self <operation> other`.
    pub fn update(&self, operation: Binary, other: &Operand) -> Result<()> {
        let records = self.records_write(other)?;
        // The tape must not save the very memory that is about to be written.
        let apart = |variable: &Self| {
            if records && sharing::overlap(&variable.values(), &self.values()) {
                variable.copy().map(Operand::Variable)
            } else {
                Ok(Operand::Variable(variable.clone()))
            }
        };
        let other = if let Operand::Variable(other) = other { apart(other)? } else { other.clone() };
        let result = operation.apply(&apart(self)?, &other)?;
        let values = self.values();
        let fits = kind(result.dtype()) <= kind(values.dtype()) && result.values().shape() == values.shape();
        ensure!(fits, "the result is {}, which cannot be written to {values}", result.values());
        self.overwrite(&result.cast(values.dtype())?)
    }

    /// Writes `source`, broadcast, to the view that [`Self::index`] would give.
    pub fn assign(&self, indices: &[Index], source: &Operand) -> Result<()> {
        let target = self.detach().index(indices)?.values();
        if self.records_write(source)? {
            return self.put(&self.positions_of(indices)?, source);
        }
        aliasing::assign(&target, &self.fitted(source, target.shape())?.values())
    }

    /// Writes `source`, broadcast, to these row-major positions. Where one repeats, the last value stays.
    pub fn put(&self, positions: &Tensor, source: &Operand) -> Result<()> {
        let records = self.records_write(source)?;
        let values = self.values();
        let source = self.fitted(source, positions.shape())?.reshape(&[positions.len()])?;
        let positions = positions.to_vec::<i64>()?;
        let is_inside = positions.iter().all(|position| (0..values.len() as i64).contains(position));
        ensure!(is_inside, "a position is outside {values}");
        if records || values.device().is_gpu() {
            // As a gather from the old values followed by the new ones, the write has a gradient and runs on a GPU.
            let source = source.to(values.device())?;
            let mut origins = Tensor::zeros(DType::I64, values.shape())?;
            let slots = origins.as_mut_slice::<i64>()?;
            for (slot, own) in slots.iter_mut().zip(0..) {
                *slot = own;
            }
            for (&position, new) in positions.iter().zip(values.len() as i64..) {
                slots[position as usize] = new;
            }
            let old = self.copy()?.into_shape(&[values.len()])?;
            return self.overwrite(&Self::concatenate(&[old, source.copy()?], 0)?.take(&origins)?);
        }
        let mut target = values.contiguous()?;
        let source = sharing::snapshot(&source.values().to(Device::Cpu)?)?;
        by_size!(values.dtype(), T => {
            let slots = target.bits_mut::<T>()?;
            for (&position, new) in positions.iter().zip(source.bits::<T>()?) {
                slots[position as usize].clone_from(new);
            }
        });
        if !values.is_contiguous() {
            aliasing::assign(&values, &target)?;
        }
        Ok(())
    }
}
