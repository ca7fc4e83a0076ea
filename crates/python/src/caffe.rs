//! The translation of Caffe 1 models, which `caffe2.python.caffe_translator` wraps.

use demitasse_caffe::{Options, State, Translated, translate};
use demitasse_proto::caffe::NetParameter;
use demitasse_proto::{Message, TextMessage};
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::gil::released;
use crate::tensor::Tensor;

type Weights = Vec<(String, Tensor)>;

/// Returns the serialized net and its weights. `state` is whether the phase is training, the level and the stages.
#[pyfunction]
pub fn translate_caffe(
    py: Python<'_>,
    definition: &str,
    weights: &[u8],
    state: (bool, i32, Vec<String>),
    is_test: bool,
    explicit_pads: bool,
    custom_types: Vec<String>,
) -> PyResult<(Vec<u8>, Weights)> {
    let (is_training, level, stages) = state;
    let state = State { is_training, level, stages };
    let options = Options { state, keeps_training: !is_test, explicit_pads, custom_types };
    let work = || {
        let mut net = TextMessage::default();
        net.merge(definition)?;
        translate(net, NetParameter::decode(weights)?, &options)
    };
    let Translated { net, weights, .. } = released(py, work).or_raise()?;
    let weights = weights.into_iter().map(|(name, values)| Ok((name, Tensor::holding(values)?)));
    Ok((net.encode(), weights.collect::<PyResult<_>>()?))
}

/// The types of Caffe layer that can be translated.
#[pyfunction]
pub fn caffe_layer_types() -> Vec<&'static str> {
    demitasse_caffe::layer_types()
}
