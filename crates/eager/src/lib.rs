//! Tensors that compute at once, with views that share memory and a tape for gradients.
//!
//! There are no kernels and no derivatives here. Arithmetic runs the operators that nets run, and the tape asks their
//! declarations for gradients. Even a view is recorded as the operator that would have copied the same elements.

mod aliasing;
mod arithmetic;
mod function;
mod promotion;
mod reduction;
mod tape;
mod variable;
mod view;
mod write;

pub use arithmetic::{Binary, Operand};
pub use function::{Argument, call};
pub use promotion::Scalar;
pub use reduction::Reduction;
pub use tape::set_recording;
pub use variable::Variable;
pub use view::{Index, resolve_axis};
