//! Translates a Caffe 1 model into a Caffe2 net and its weights.
//!
//! The old format, with `layers`, and the new one, with `layer`, have the same names for their fields, so one rule for
//! each type of layer reads both. A field that the rule does not read is an error, since forks of Caffe add their own.

mod fields;
mod layer;
mod layers;
mod net;
mod state;

pub use layers::layer_types;
pub use net::{CUSTOM_LAYER, Options, Translated, translate};
pub use state::State;
