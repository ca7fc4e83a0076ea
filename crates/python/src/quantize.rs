//! What `demitasse.quantize` calls.

use std::path::PathBuf;

use demitasse::quantize::{Example, Options, Summary};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::gil::released;
use crate::model::{Feeds, Model, converted};

type Layer = (String, String, Option<f64>, bool);
/// The scheme, the operator set, the layers to keep in float, how many more to keep, and whether to rank the layers.
type Settings = (String, i64, Vec<String>, usize, bool);
/// The sizes of the weights, the distances of the outputs, and the layers.
type Fields = ([usize; 2], Vec<(String, f64)>, Vec<Layer>);

/// Writes a model with narrow weights.
#[pyfunction]
pub fn quantize(
    py: Python<'_>,
    model: &Model,
    path: PathBuf,
    examples: Vec<Feeds<'_>>,
    settings: Settings,
) -> PyResult<Fields> {
    let model = &model.0;
    let (scheme, opset, keep_float, keep_worst, ranks_layers) = settings;
    let scheme = scheme.parse().map_err(PyValueError::new_err)?;
    let options = Options { scheme, opset, keep_float, keep_worst, ranks_layers };
    let inputs = examples.iter().map(|feeds| converted(feeds, model.inputs())).collect::<PyResult<Vec<_>>>()?;
    let summary = released(py, || {
        let examples: Vec<Example<'_>> = inputs.iter().map(|inputs| inputs.views.clone()).collect();
        let invented = if examples.is_empty() { demitasse::cli::invented_inputs(model)? } else { Vec::new() };
        let invented = invented.iter().map(|(name, tensor)| (name.as_str(), tensor.clone())).collect();
        let typical = examples.first().unwrap_or(&invented);
        demitasse::quantize::quantize(model, typical, &examples, &options, &path, &|_, _, _| {})
    });
    let Summary { weight_bytes, distances, layers, .. } = summary.or_raise()?;
    let layers = layers.into_iter().map(|layer| (layer.name, layer.kind, layer.distance, layer.is_float));
    Ok((weight_bytes, distances, layers.collect()))
}
