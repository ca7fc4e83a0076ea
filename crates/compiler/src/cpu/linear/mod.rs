//! Packs the weights of fully connected layers, once for all shapes, and joins to each the operators that follow it.
//!
//! The packed form is the only copy that a model keeps. A conversion, or feeding another weight, unpacks it again.

mod operator;

use std::collections::HashMap;
use std::sync::Arc;

use demitasse_ir::{Block, Graph, Node, NodeId, ValueId};
use demitasse_kernels::{Matrix, PackedMatrix, WeightStore};
use demitasse_ops::Order;
use demitasse_ops::roles::{Epilogue, Image, Operands, Roles, WeightMatrix};
use demitasse_runtime::{Fact, Result};
use demitasse_tensor::{DType, Dim, Dims, Extents, Shape, Tensor};

pub(crate) use self::operator::Layer;
use self::operator::{Follower, Operand};

/// One of a model's weights, as it can be restored from its packed form.
#[derive(Clone)]
pub(crate) struct PackedWeight {
    matrix: Arc<PackedMatrix>,
    transposed: bool,
    dtype: DType,
    shape: Shape,
}

impl PackedWeight {
    pub fn unpack(&self) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(DType::F32, &self.shape)?;
        self.matrix.unpack(tensor.as_mut_slice()?, self.transposed);
        Ok(tensor.cast(self.dtype)?)
    }
}

/// Gives each layer with constant weights its packed form. `on_packed` gets each source that need no longer be kept.
pub(crate) fn pack_layers(
    graph: &mut Graph,
    store: &WeightStore,
    on_packed: &mut dyn FnMut(ValueId, PackedWeight),
) -> Result<()> {
    let reader_counts = graph.count_readers();
    let body = graph.body.clone();
    Packer { graph, store, on_packed, reader_counts, packed: HashMap::new() }.pack_block(&body)?;
    graph.prune();
    Ok(())
}

struct Packer<'a> {
    graph: &'a mut Graph,
    store: &'a WeightStore,
    on_packed: &'a mut dyn FnMut(ValueId, PackedWeight),
    reader_counts: Vec<usize>,
    /// Layers that share their weights share the packed form too.
    packed: HashMap<(ValueId, WeightMatrix), Arc<PackedMatrix>>,
}

impl Packer<'_> {
    fn pack_block(&mut self, block: &Block) -> Result<()> {
        // The layer that writes each value of this block, with that node's inputs.
        let mut layers = HashMap::new();
        for &id in &block.nodes {
            let node = self.graph[id].clone();
            node.blocks.iter().try_for_each(|inner| self.pack_block(inner))?;
            if node.has_blocks() || node.has_effects || node.blob_names.is_some() || node.outputs.len() != 1 {
                continue;
            }
            let packed = self.pack(&node)?.map(|layer| (layer, vec![node.inputs[0]]));
            if let Some((layer, inputs)) = packed.or_else(|| self.join(&node, &layers)) {
                self.replace(id, &layer, &inputs)?;
                layers.insert(node.outputs[0], (layer, inputs));
            }
        }
        Ok(())
    }

    fn replace(&mut self, id: NodeId, layer: &Layer, inputs: &[ValueId]) -> Result<()> {
        let operator = layer.clone().into_operator(self.graph.names_of(inputs))?;
        let node = self.graph.node_mut(id);
        node.operator = Arc::new(operator);
        node.inputs = inputs.into();
        Ok(())
    }

    /// The layer that a node is, if it has constant float32 weights that fit its bias.
    fn pack(&mut self, node: &Node) -> Result<Option<Layer>> {
        let constant = |position: usize| {
            let tensor = self.graph.facts[*node.inputs.get(position)?].value.clone()?;
            (tensor.dtype() == DType::F32 && !tensor.is_empty()).then_some(tensor)
        };
        let Some(weights) = constant(1) else { return Ok(None) };
        let Some(matrix) = node.operator.weight_matrix(weights.shape()) else { return Ok(None) };
        let bias = constant(2).filter(|bias| node.operator.is_weight(2) && bias.shape() == [matrix.columns]);
        if node.inputs.len() > 2 && bias.is_none() {
            return Ok(None);
        }

        let WeightMatrix { depth, columns, transposed } = matrix;
        let values = weights.as_slice()?;
        let right = if transposed { Matrix::new(values, columns, depth) } else { Matrix::new(values, depth, columns) };
        let pack = || Arc::new(PackedMatrix::stored(right.transposed_if(transposed), self.store));
        let packed = self.packed.entry((node.inputs[1], matrix)).or_insert_with(pack).clone();
        self.release(node.inputs[1], &packed, transposed);
        Layer::new(node.operator.clone(), packed, Fact::like(&weights), bias).map(Some)
    }

    /// Drops the plain weights after their last reader, and the source that they were converted or transposed from.
    fn release(&mut self, weights: ValueId, matrix: &Arc<PackedMatrix>, mut transposed: bool) {
        self.reader_counts[weights] -= 1;
        if self.reader_counts[weights] > 0 {
            return;
        }
        let graph = &mut *self.graph;
        graph.facts[weights].value = None;
        let mut source = weights;
        while let Some(node) = graph.writer(source) {
            let input = node.inputs.first().map(|&input| &graph.facts[input]);
            let is_matrix = input.and_then(|fact| fact.dims.as_ref()).is_some_and(|dims| dims.len() == 2);
            let is_narrow = input.and_then(|fact| fact.dtype).is_some_and(DType::is_narrow_float);
            if is_matrix && node.operator.permutation(2).is_some_and(|order| order[..] == [1, 0]) {
                transposed = !transposed;
            } else if !(is_narrow && node.operator.converts() && graph.facts[source].dtype == Some(DType::F32)) {
                return;
            }
            source = node.inputs[0];
        }
        let fact = &mut graph.facts[source];
        let (Some(dtype), Some(shape)) = (fact.dtype, fact.dims.as_ref().and_then(Dims::sizes)) else { return };
        if matrix.is_exact() && self.reader_counts[source] == 0 {
            (self.on_packed)(source, PackedWeight { matrix: matrix.clone(), transposed, dtype, shape: shape.into() });
            fact.value = None;
        }
    }

    /// The layer that does this node too, if that is its only reader and fits its epilogue.
    fn join(&self, node: &Node, layers: &HashMap<ValueId, (Layer, Vec<ValueId>)>) -> Option<(Layer, Vec<ValueId>)> {
        (0..node.inputs.len()).rev().find_map(|position| {
            let result = node.inputs[position];
            let (layer, inputs) = layers.get(&result).filter(|_| self.reader_counts[result] == 1)?;
            let next = self.epilogue_of(node, position, layer.columns())?;
            let mut inputs = inputs.clone();
            let mut operands = Vec::new();
            for &input in &node.inputs {
                operands.push(if input == result {
                    Operand::Previous
                } else if next.has_addend {
                    inputs.push(input);
                    Operand::Addend
                } else {
                    Operand::Constant(self.graph.facts[input].value.clone()?)
                });
            }
            Some((layer.followed_by(Follower { operator: node.operator.clone(), operands }, &next)?, inputs))
        })
    }

    /// The epilogue that a node is for a layer's result. Operators state that for known shapes, so each free size is
    /// given some number here. The layer checks in each run that an addend really has the result's shape.
    fn epilogue_of(&self, node: &Node, position: usize, columns: usize) -> Option<Epilogue> {
        const ANY_SIZE: usize = 2;
        let facts = &self.graph.facts;
        let matrix = Dims::from_slice(&[Dim::UNKNOWN, columns.into()]);
        let dims = facts[node.inputs[position]].dims.as_ref().or((node.inputs.len() == 1).then_some(&matrix))?;
        let shape: Shape = dims.iter().map(|size| size.known().unwrap_or(ANY_SIZE)).collect();
        let result = Fact::new(DType::F32, &shape[..]);
        let may_be_alike = |fact: &Fact| {
            let fits = |own: &Dims| own.len() == dims.len() && own.iter().zip(dims).all(|(a, &b)| a.may_equal(b));
            fact.value.is_none()
                && fact.dtype.is_none_or(|dtype| dtype == DType::F32)
                && fact.dims.as_ref().is_none_or(fits)
        };
        let inputs: Vec<_> =
            node.input_facts(facts).into_iter().map(|fact| if may_be_alike(fact) { &result } else { fact }).collect();
        if node.operator.infer(&inputs).ok()? != [result.clone()] {
            return None;
        }
        let operands = Operands { inputs: &inputs, outputs: &[&result] };
        node.operator.epilogue(&Image { operands, position, order: Order::Nhwc, shape: &shape })
    }
}
