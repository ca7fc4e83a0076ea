//! Products of matrices and of vectors.

mod determinant;
mod distance;
mod fourier;
pub(crate) mod fully_connected;
mod grouped;
mod interactions;
pub(crate) mod matmul;
mod matmul_gradient;
mod tensor_train;

use demitasse_runtime::Registry;

pub(crate) fn register(ops: &Registry) {
    determinant::register(ops);
    distance::register(ops);
    fourier::register(ops);
    fully_connected::register(ops);
    grouped::register(ops);
    interactions::register(ops);
    matmul::register(ops);
    matmul_gradient::register(ops);
    tensor_train::register(ops);
}
