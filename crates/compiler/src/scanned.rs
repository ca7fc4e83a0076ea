//! Collects a value from every pass of a loop.

use demitasse_runtime::{Fact, Result, Value, ensure};
use demitasse_tensor::{Device, Tensor};

/// The values of the passes so far, along a new first axis.
#[derive(Default)]
pub(crate) struct Scanned(Option<Tensor>);

impl Scanned {
    /// Adds the value of the next pass. `name` is for errors.
    pub fn push(&mut self, value: &Value, name: &str) -> Result<()> {
        let tensor = value.tensor(name)?.to(Device::Cpu)?;
        let row = tensor.reshaped(&[&[1], tensor.shape()].concat())?;
        let Some(rows) = &mut self.0 else {
            self.0 = Some(row.deep_copy()?);
            return Ok(());
        };
        let earlier = &rows.shape()[1..];
        ensure!(earlier == tensor.shape(), "{name:?} is {tensor}, but had the shape {earlier:?} in earlier passes");
        Ok(rows.append(&row)?)
    }

    /// The result. Without a pass, `fact` tells its type and shape, and a size that is not known is zero.
    pub fn finish(self, fact: impl FnOnce() -> Result<Fact>) -> Result<Value> {
        if let Some(rows) = self.0 {
            return Ok(rows.into());
        }
        let fact = fact()?;
        let sizes = fact.dims.iter().flatten().skip(1).map(|size| size.known().unwrap_or(0));
        let shape: Vec<_> = std::iter::once(0).chain(sizes).collect();
        Ok(Tensor::zeros(fact.known_dtype()?, &shape)?.into())
    }
}
