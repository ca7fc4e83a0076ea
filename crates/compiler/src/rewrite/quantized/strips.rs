//! A depthwise convolution runs in strips with the pointwise ones around it, whose images are a network's widest.

use demitasse_ir::{Graph, NodeId, Patch};
use demitasse_ops::quantized::{QuantizedLayer, QuantizedStrips};

use super::epilogue::Layer;
use super::{conversion, output, written_by};

/// The position of a layer's packed weights among its inputs. Those before are what it reads of the last layer.
const PACKED: usize = 3;

fn is_pointwise(layer: &QuantizedLayer) -> bool {
    layer.spatial_rank() == 2 && layer.filter[2..] == [1, 1] && layer.rounding.is_some()
}

pub(super) fn rule(graph: &Graph, node: NodeId) -> Option<Patch> {
    let (last, _) = written_by::<QuantizedLayer>(graph, output(graph, node)?).filter(|(_, last)| is_pointwise(last))?;
    // The layer that writes a layer's input, if it has no addend and its bytes are read as it meant them.
    let before = |reader: &demitasse_ir::Node| {
        let (bytes, read_as) = conversion(graph, reader)?;
        let layer = Layer::behind(graph, bytes).filter(|layer| layer.node.outputs[0] == bytes)?;
        let rounding = layer.arguments.rounding?.0;
        let is_same = (rounding.scale, rounding.zero_point) == (read_as.scale, read_as.zero_point);
        (is_same && layer.arguments.addend.is_none()).then_some(layer)
    };
    let middle = before(last).filter(|layer| layer.arguments.layout().is_ok_and(|layout| layout.is_depthwise()))?;
    let first = before(middle.node).filter(|layer| is_pointwise(layer.arguments));
    let nodes = Vec::from_iter(first.map(|layer| layer.node).into_iter().chain([middle.node, last]));

    let mut inputs = nodes[0].inputs[..PACKED].to_vec();
    inputs.extend(nodes.iter().flat_map(|node| &node.inputs[PACKED..]));
    let strips = QuantizedStrips::of(nodes.iter().map(|node| node.operator.definition().clone()).collect());
    Patch::replace_from(graph, &inputs, |inputs| inputs[0].builder.emit(strips, inputs))
}
