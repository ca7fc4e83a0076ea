//! Products of matrices and of vectors.

mod distance;
mod fourier;
pub(crate) mod fully_connected;
mod interactions;
pub(crate) mod matmul;
mod tensor_train;

use demitasse_runtime::Registry;

pub(crate) fn register(ops: &Registry) {
    distance::register(ops);
    fourier::register(ops);
    fully_connected::register(ops);
    interactions::register(ops);
    matmul::register(ops);
    tensor_train::register(ops);
}
