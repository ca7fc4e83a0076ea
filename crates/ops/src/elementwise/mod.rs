//! Operators that compute each element of the output from the matching elements of the inputs.

pub(crate) mod activation;
pub(crate) mod arithmetic;
mod calibration;
mod cast;
mod logic;
pub(crate) mod math;
pub(crate) mod prelu;
mod remainder;
mod row_scaling;
mod select;
mod strings;
mod variadic;

use demitasse_runtime::Registry;

pub(crate) fn register(ops: &Registry) {
    activation::register(ops);
    arithmetic::register(ops);
    calibration::register(ops);
    cast::register(ops);
    logic::register(ops);
    math::register(ops);
    prelu::register(ops);
    remainder::register(ops);
    row_scaling::register(ops);
    select::register(ops);
    strings::register(ops);
    variadic::register(ops);
}
