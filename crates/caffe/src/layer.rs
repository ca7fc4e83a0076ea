//! One layer, as a rule reads it, and the net that the rule adds to.

use std::collections::{HashMap, HashSet};

use demitasse_ops::registry;
use demitasse_proto::OperatorDef;
use demitasse_proto::caffe::BlobProto;
use demitasse_runtime::{Error, Fact, Operator, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Tensor};

use crate::fields::Fields;

/// The operators, weights and inputs so far.
#[derive(Default)]
pub(crate) struct NetBuilder {
    pub operators: Vec<OperatorDef>,
    pub weights: Vec<(String, Tensor)>,
    /// Each input, with its shape if the file states one.
    pub inputs: Vec<(String, Option<Vec<usize>>)>,
    /// What is known of each blob, for any batch and any size of image.
    pub facts: HashMap<String, Fact>,
    pub taken_names: HashSet<String>,
}

impl NetBuilder {
    /// Adds an input. Without a shape it is taken for images, or for labels if it is not the first of its layer.
    pub fn add_input(&mut self, name: &str, shape: Option<Vec<usize>>, is_first: bool) {
        let mut dims = Dims::from_elem(Dim::UNKNOWN, shape.as_ref().map_or(if is_first { 4 } else { 1 }, Vec::len));
        if let Some([_, channels, ..]) = shape.as_deref() {
            dims[1] = Dim::from(*channels);
        }
        self.facts.insert(name.into(), Fact::new(DType::F32, dims));
        self.inputs.push((name.into(), shape));
    }
}

pub(crate) struct Layer<'n> {
    pub net: &'n mut NetBuilder,
    pub name: String,
    pub bottoms: Vec<String>,
    pub tops: Vec<String>,
    /// Its fields other than the name, the type, the blobs and the rules.
    pub fields: Fields,
    pub blobs: Vec<BlobProto>,
    pub is_test: bool,
    pub explicit_pads: bool,
}

impl Layer<'_> {
    /// Fails unless it has these numbers of bottoms and tops.
    pub fn expect_blobs(&self, bottoms: usize, tops: usize) -> Result<()> {
        let found = (self.bottoms.len(), self.tops.len());
        ensure!(
            found == (bottoms, tops),
            "it has {} bottoms and {} tops, but {bottoms} and {tops} are wanted",
            found.0,
            found.1
        );
        Ok(())
    }

    /// The bottom and the top of a layer that has one of each.
    pub fn bottom_and_top(&self) -> Result<(String, String)> {
        self.expect_blobs(1, 1)?;
        Ok((self.bottoms[0].clone(), self.tops[0].clone()))
    }

    /// What is known of the shape of a blob.
    pub fn dims(&self, blob: &str) -> Result<Dims> {
        let dims = self.net.facts.get(blob).and_then(|fact| fact.dims.clone());
        dims.ok_or_else(|| Error::unsupported(format!("the rank of {blob:?} is not known")))
    }

    /// An axis of a blob. A negative one counts from the end.
    pub fn axis(&self, blob: &str, axis: i64) -> Result<usize> {
        if let Ok(axis) = usize::try_from(axis) {
            return Ok(axis);
        }
        let rank = self.dims(blob)?.len();
        usize::try_from(axis + rank as i64).or_else(|_| fail!("there is no axis {axis} in {rank} dimensions"))
    }

    /// A name that no blob has. It is the top's with a suffix, as `conv1_w` is, or else the layer's.
    pub fn new_name(&mut self, suffix: &str) -> String {
        let mut name = format!("{}_{suffix}", self.tops.first().unwrap_or(&self.name));
        if self.net.taken_names.contains(&name) {
            name = format!("{}_{suffix}", self.name);
        }
        while !self.net.taken_names.insert(name.clone()) {
            name = format!("{name}_{}", self.net.operators.len());
        }
        name
    }

    /// The trained blob at a position, in the shape that the file gives it.
    pub fn blob(&mut self, position: usize) -> Result<Tensor> {
        let count = self.blobs.len();
        let Some(blob) = self.blobs.get_mut(position).map(std::mem::take) else {
            let error =
                Error::new(format!("the weights hold {count} blobs for it, but at least {} are wanted", position + 1));
            return Err(error.help("give the .caffemodel that was trained with this .prototxt"));
        };
        let four_sizes = [blob.num, blob.channels, blob.height, blob.width].map(|size| size.unwrap_or(0).into());
        let sizes = blob.shape.map_or(four_sizes.into(), |shape| shape.dim);
        let Ok(shape) = sizes.iter().map(|&size| usize::try_from(size)).collect::<Result<Vec<_>, _>>() else {
            fail!("its blob {position} has the shape {sizes:?}")
        };
        let tensor = if blob.double_data.is_empty() {
            Tensor::from_slice(&shape, &blob.data)
        } else {
            Tensor::from_slice(&shape, &blob.double_data).and_then(|tensor| tensor.cast(DType::F32))
        };
        tensor.map_err(|error| Error::from(error).within(format!("its blob {position}")))
    }

    /// The trained blob at a position, as a vector.
    pub fn vector(&mut self, position: usize) -> Result<Tensor> {
        let blob = self.blob(position)?;
        Ok(blob.reshaped(&[blob.len()])?)
    }

    /// Adds a weight, and returns its name.
    pub fn weight(&mut self, suffix: &str, tensor: Tensor) -> String {
        let name = self.new_name(suffix);
        self.net.facts.insert(name.clone(), Fact::constant(tensor.clone()));
        self.net.weights.push((name.clone(), tensor));
        name
    }

    /// Adds an operator, which must fit what is known of its inputs.
    pub fn add(&mut self, definition: OperatorDef) -> Result<()> {
        let unknown = Fact::default();
        let inputs: Vec<_> = definition.input.iter().map(|name| self.net.facts.get(name).unwrap_or(&unknown)).collect();
        let outputs = Operator::new(registry(), definition.clone(), None)?.infer(&inputs)?;
        self.net.facts.extend(definition.output.iter().cloned().zip(outputs));
        self.net.operators.push(definition);
        Ok(())
    }

    /// Adds an operator that computes a step towards the layer's result, and returns its output.
    pub fn step(&mut self, mut definition: OperatorDef) -> Result<String> {
        let output = self.new_name(&definition.kind().to_lowercase());
        definition.output.insert(0, output.clone());
        self.add(definition)?;
        Ok(output)
    }

    /// Adds the operator that writes the layer's one top.
    pub fn finish(&mut self, mut definition: OperatorDef) -> Result<()> {
        ensure!(self.tops.len() == 1, "it has {} tops, but one is wanted", self.tops.len());
        definition.output.insert(0, self.tops[0].clone());
        self.add(definition)
    }
}

/// An operator on some blobs, for [`Layer::step`] or [`Layer::finish`] to give an output.
pub(crate) fn call(kind: &str, inputs: &[&String]) -> OperatorDef {
    OperatorDef::new(kind, inputs.iter().copied(), [""; 0])
}
