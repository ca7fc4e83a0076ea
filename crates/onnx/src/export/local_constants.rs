//! Gives each sub-graph its own copy of the sizes and axes that it reads.
//!
//! ONNX's shape inference sees only the types of an outer graph's constants. Without their values it cannot follow a
//! `Slice` or a `Reshape`, and its checker then refuses a `Resize` of the result.

use std::collections::{HashMap, HashSet};

use demitasse_proto::onnx::{GraphProto, NodeProto, TensorProto, data_type};
use demitasse_tensor::MAX_RANK;

use super::file::Names;

/// The longest list of sizes is that of the pads, with two for each axis.
fn lists_sizes(constant: &TensorProto) -> bool {
    let is_short =
        matches!(constant.dims[..], [] | [_]) && constant.dims.iter().all(|&size| size <= 2 * MAX_RANK as i64);
    is_short && constant.data_type == Some(data_type::INT64)
}

fn sub_graphs(nodes: &mut [NodeProto]) -> impl Iterator<Item = &mut GraphProto> {
    nodes.iter_mut().flat_map(|node| &mut node.attribute).flat_map(|attribute| &mut attribute.g)
}

/// `names` holds the names of all the model's values.
pub(super) fn distribute(graph: &mut GraphProto, names: &mut Names) {
    let lists = graph.initializer.iter().filter(|constant| lists_sizes(constant));
    let lists: HashMap<_, _> = lists.filter_map(|list| Some((list.name.clone()?, list.clone()))).collect();
    sub_graphs(&mut graph.node).for_each(|inner| copy_into(inner, &lists, names));

    let still_read: HashSet<_> = graph.node.iter().flat_map(|node| &node.input).collect();
    let is_needed = |name: &String| still_read.contains(name) || !lists.contains_key(name);
    graph.initializer.retain(|constant| constant.name.as_ref().is_none_or(is_needed));
}

fn copy_into(graph: &mut GraphProto, lists: &HashMap<String, TensorProto>, names: &mut Names) {
    let mut copies = HashMap::new();
    for input in graph.node.iter_mut().flat_map(|node| &mut node.input) {
        let Some(list) = lists.get(input) else { continue };
        let copy = copies.entry(input.clone()).or_insert_with(|| {
            let name = names.claim(input, names.count());
            graph.initializer.push(TensorProto { name: Some(name.clone()), ..list.clone() });
            name
        });
        input.clone_from(copy);
    }
    sub_graphs(&mut graph.node).for_each(|inner| copy_into(inner, lists, names));
}
