//! Helpers that several families share. Nothing here declares an operator.

#[macro_use]
mod dispatch;

pub(crate) mod axes;
pub(crate) mod broadcast;
pub mod compose;
pub(crate) mod heads;
mod images;
pub(crate) mod imported;
pub(crate) mod indices;
pub(crate) mod inputs;
pub(crate) mod log_file;
pub(crate) mod ordering;
pub(crate) mod packed;
pub(crate) mod picking;
pub(crate) mod rearranged;
pub(crate) mod resample;
pub mod roles;
pub(crate) mod rows;
pub(crate) mod selection;
pub(crate) mod unary;
pub(crate) mod wide;
pub(crate) mod window;
