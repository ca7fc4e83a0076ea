//! Memory that grows with the input. `push` and `to_vec` would abort the process when it runs out.

use crate::{Error, Result};

/// An argument's struct has some hundreds of bytes. A real one takes a dozen in a file, and an empty one two.
pub(crate) const MAX_GROWTH: usize = 64;
const FREE_BYTES: usize = 256 << 20;

/// The bytes that the structs of one input's nested messages may still take.
#[derive(Clone, Copy)]
pub struct Allowance(usize);

impl Allowance {
    pub fn new(input_size: usize) -> Self {
        Self(input_size.saturating_mul(MAX_GROWTH).saturating_add(FREE_BYTES))
    }

    pub fn spend_on<M>(&mut self) -> Result<()> {
        self.0 = self.0.checked_sub(size_of::<M>()).ok_or(Error::TooManyMessages)?;
        Ok(())
    }
}

pub fn push<T>(values: &mut Vec<T>, value: T) -> Result<()> {
    values.try_reserve(1)?;
    values.push(value);
    Ok(())
}

pub fn extend(bytes: &mut Vec<u8>, more: &[u8]) -> Result<()> {
    bytes.try_reserve(more.len())?;
    bytes.extend_from_slice(more);
    Ok(())
}

/// Stable Rust has no fallible `Box`, so a block of that size is asked for first, and freed for the box to take.
pub fn boxed<T>(value: T) -> Result<Box<T>> {
    let mut trial = Vec::<T>::new();
    trial.try_reserve_exact(1)?;
    drop(std::hint::black_box(trial));
    Ok(Box::new(value))
}
