//! The places where this crate makes and writes aliases.
//!
//! A variable's views share its memory, as in PyTorch. That rests on the aliasing rule of [`sharing`], which this crate
//! keeps in two ways. It holds no slice of a variable beyond one call. And each call either runs an operator, which
//! writes new memory, or writes one view from a source that does not overlap it.
//!
//! Two threads that use one variable while one of them writes it race, as they do in NumPy and PyTorch.
#![allow(unsafe_code)]

use demitasse_runtime::Result;
use demitasse_tensor::{Tensor, sharing};

/// Makes the tensor the memory of a variable, whose views see each other's writes.
#[inline]
pub(crate) fn adopt(values: Tensor) -> Result<Tensor> {
    // SAFETY: the crate keeps the aliasing rule, as the module's comment explains.
    Ok(unsafe { sharing::adopt(values) }?)
}

/// Writes `source` through a view of a variable's memory.
pub(crate) fn assign(target: &Tensor, source: &Tensor) -> Result<()> {
    // SAFETY: no slice of a variable outlives the call that took it, and each caller has dropped its own.
    Ok(unsafe { sharing::assign(target, source) }?)
}

/// Moves a variable's memory to where other processes can map it.
#[cfg(unix)]
pub(crate) fn move_to_shared_memory(values: &Tensor) -> Result<()> {
    // SAFETY: the new memory belongs to the same variables, for which the crate keeps the aliasing rule.
    Ok(unsafe { demitasse_tensor::shared_memory::relocate(values) }?)
}
