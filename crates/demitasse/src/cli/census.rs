//! What a model's files say by themselves, even where the model cannot be loaded.

use std::collections::BTreeMap;
use std::path::PathBuf;

use demitasse_formats::NetFiles;
use demitasse_graph::ssa::free_inputs;
use demitasse_onnx::Description;
use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::{Fact, Result};
use demitasse_tensor::Tensor;

use crate::Port;
use crate::loader::{file_error, read_weights};
use crate::source::ModelSource;

#[derive(Default)]
pub(super) struct Census {
    /// The predict net, or an ONNX file's nodes under its own names.
    pub net: NetDef,
    pub net_path: PathBuf,
    pub weights_path: Option<PathBuf>,
    /// How often the net uses each type of operator.
    pub operators: BTreeMap<String, usize>,
    /// The types, in the init net too, that Demitasse lacks.
    pub unsupported: BTreeMap<String, usize>,
    /// The shape of each blob that the files fill.
    pub filled: BTreeMap<String, Vec<usize>>,
    /// Set for an ONNX file.
    pub onnx: Option<Description>,
}

/// Calls `visit` with the type of an operator, and of each one in the nets that it holds.
fn visit_kinds(operator: &OperatorDef, visit: &mut impl FnMut(&str)) {
    visit(operator.kind());
    let nets = operator.arg.iter().flat_map(|argument| argument.n.as_deref().into_iter().chain(&argument.nets));
    nets.flat_map(|net| &net.op).for_each(|inner| visit_kinds(inner, visit));
}

fn sizes(dims: &[i64]) -> Vec<usize> {
    dims.iter().map(|&size| size.max(0) as usize).collect()
}

/// The number of elements in a shape that a file declares, which may be absurd.
pub(super) fn volume(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size))
}

impl Census {
    pub fn of(source: &ModelSource) -> Result<Self> {
        let mut census = Self::default();
        let net = match source {
            ModelSource::Nets(files) => {
                census.add_weights_of(files)?;
                census.net_path = files.predict.path.clone();
                files.predict.decode().map_err(file_error)?
            }
            ModelSource::Onnx(source) => {
                let description = &source.file.description;
                census.filled.extend(description.weights.iter().map(|(name, dims)| (name.clone(), sizes(dims))));
                census.net_path = source.file.path.clone();
                census.onnx = Some(description.clone());
                description.net.clone()
            }
            ModelSource::Caffe(definition, weights, translated) => {
                census.add_tensors(&translated.weights);
                census.net_path = definition.clone();
                census.weights_path = weights.clone();
                translated.net.clone()
            }
        };
        for operator in &net.op {
            visit_kinds(operator, &mut |kind| *census.operators.entry(kind.into()).or_default() += 1);
            census.note_unsupported(operator);
        }
        Ok(Self { net, ..census })
    }

    fn add_weights_of(&mut self, files: &NetFiles) -> Result<()> {
        self.weights_path = files.init.as_ref().map(|init| init.path.clone());
        let init = files.init.as_ref().map(|init| init.open()).transpose().map_err(file_error)?;
        for operator in init.into_iter().flat_map(|(_, operators)| operators) {
            let operator = operator.map_err(file_error)?;
            self.note_unsupported(&operator);
            let shape = operator.argument("shape").map(|shape| sizes(&shape.ints)).unwrap_or_default();
            self.filled.extend(operator.output.into_iter().map(|name| (name, shape.clone())));
        }
        if let Some(file) = &files.weights {
            self.add_tensors(&read_weights(file)?);
        }
        Ok(())
    }

    fn add_tensors(&mut self, tensors: &[(String, Tensor)]) {
        self.filled.extend(tensors.iter().map(|(name, tensor)| (name.clone(), tensor.shape().to_vec())));
    }

    fn note_unsupported(&mut self, operator: &OperatorDef) {
        visit_kinds(operator, &mut |kind| {
            let is_unsupported = match &self.onnx {
                Some(description) => description.unsupported.contains(kind),
                None => demitasse_ops::registry().find(kind).is_none(),
            };
            if is_unsupported {
                *self.unsupported.entry(kind.into()).or_default() += 1;
            }
        });
    }

    /// The inputs and the outputs, as an ONNX file declares them or as far as a Caffe2 net's names tell them.
    pub fn declared_ports(&self) -> [Vec<Port>; 2] {
        if let Some(description) = &self.onnx {
            let lists = [&description.inputs, &description.outputs];
            return lists.map(|ports| ports.iter().map(|(name, fact)| Port::new(name, fact)).collect());
        }
        let mut inputs = Vec::from_iter(free_inputs(&self.net.op));
        inputs.retain(|name| self.filled.get(*name).is_none_or(|shape| volume(shape) <= 1));
        let outputs = match self.net.op.last() {
            Some(last) if self.net.external_output.is_empty() => &last.output,
            _ => &self.net.external_output,
        };
        let outputs = outputs.iter().map(String::as_str).collect();
        [inputs, outputs].map(|names| names.into_iter().map(|name| Port::new(name, &Fact::default())).collect())
    }
}
