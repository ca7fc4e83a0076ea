use std::fmt;
use std::ops::Index;
use std::path::Path;

use demitasse_onnx::Dialect;
use demitasse_runtime::Result;
use demitasse_runtime::onnx::OPSET;
use demitasse_tensor::Tensor;

use crate::Port;

/// A compiled net with its weights. Any number of threads may run it at once.
pub struct Model(pub(crate) demitasse_compiler::Model);

impl Model {
    /// The blobs that are meant to be fed.
    pub fn inputs(&self) -> &[Port] {
        self.0.inputs()
    }

    /// The blobs that a run returns.
    pub fn outputs(&self) -> &[Port] {
        self.0.outputs()
    }

    /// Runs the net. The first run with each shape of input also compiles it for that shape.
    ///
    /// A weight may be fed too, and keeps that value. A blob that the net reads and then overwrites is state that lasts
    /// to the next run, and runs that read state take turns.
    pub fn run<'a>(&self, inputs: impl IntoIterator<Item = (&'a str, Tensor)>) -> Result<Outputs> {
        let tensors = self.0.run(&Vec::from_iter(inputs), None)?;
        Ok(Outputs(self.outputs().iter().map(|port| port.name.clone()).zip(tensors).collect()))
    }

    /// Writes the model as an ONNX file of operator set 17, whose inputs are those of `examples`.
    ///
    /// Only their types and shapes matter. Each size that the model leaves free stays free.
    /// Weights of more than 2 GB go to a second file, with `.data` after its name.
    pub fn to_onnx<'a>(
        &self,
        path: impl AsRef<Path>,
        examples: impl IntoIterator<Item = (&'a str, Tensor)>,
    ) -> Result<()> {
        self.to_onnx_with_opset(path, examples, OPSET)
    }

    /// [`Self::to_onnx`] for an operator set from 13 to 29. From 23 on, attention and every norm stay single nodes.
    pub fn to_onnx_with_opset<'a>(
        &self,
        path: impl AsRef<Path>,
        examples: impl IntoIterator<Item = (&'a str, Tensor)>,
        opset: i64,
    ) -> Result<()> {
        let lowered = self.0.lower(&Vec::from_iter(examples), Dialect::Onnx(opset))?;
        crate::writing::onnx(&lowered, path.as_ref()).map(drop)
    }

    #[doc(hidden)]
    pub fn compiled(&self) -> &demitasse_compiler::Model {
        &self.0
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("inputs", &self.inputs()).field("outputs", &self.outputs()).finish()
    }
}

/// The results of a run, in the order of [`Model::outputs`]. Index it by position or by name.
#[derive(Clone, Debug)]
pub struct Outputs(Vec<(String, Tensor)>);

impl Outputs {
    /// The output of that name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, tensor)| tensor)
    }
}

impl Index<usize> for Outputs {
    type Output = Tensor;

    fn index(&self, position: usize) -> &Tensor {
        &self.0[position].1
    }
}

impl Index<&str> for Outputs {
    type Output = Tensor;

    fn index(&self, name: &str) -> &Tensor {
        self.get(name).unwrap_or_else(|| panic!("the model has no output {name:?}"))
    }
}

impl IntoIterator for Outputs {
    type Item = (String, Tensor);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}
