//! Recurrent layers, and the reversal of their sequences.

use demitasse_ops::compose::Val;
use demitasse_runtime::{Result, fail};

use super::{Node, Rules};

pub(super) const RULES: Rules = &[("LSTM GRU RNN", layer)];

pub(super) const MOVES: Rules = &[("ReverseSequence", |node| {
    let x = node.input(0)?;
    let lengths = node.input(1)?;
    match (node.int("time_axis").unwrap_or(0), node.int("batch_axis").unwrap_or(1)) {
        (0, 1) => Ok(x.combine("ReversePackedSegs", lengths)),
        (1, 0) => {
            let swap = Vec::from_iter([1, 0].into_iter().chain(2..x.rank()?));
            Ok(x.transpose(&swap).combine("ReversePackedSegs", lengths).transpose(&swap))
        }
        (time, batch) => fail!("time_axis is {time} and batch_axis {batch}, but one must be 0 and the other 1"),
    }
})];

fn layer<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let mut names = vec!["direction", "hidden_size", "clip", "activations", "activation_alpha", "activation_beta"];
    match node.kind.as_str() {
        "LSTM" => names.push("input_forget"),
        "GRU" => names.push("linear_before_reset"),
        _ => {}
    }
    let layer = node.passing(&format!("onnx::{}", node.kind), &names);
    // The first operator sets said whether the output Y is wanted.
    node.ignore(&["output_sequence"]);

    let is_batch_first = node.flag("layout");
    let swapped = |value: Val<'b>| value.transpose(&[1, 0, 2]);
    let mut inputs = node.inputs_with_gaps();
    if is_batch_first {
        // These are X and the initial states.
        for position in [0, 5, 6].into_iter().filter(|&position| node.optional(position).is_some()) {
            inputs[position] = swapped(inputs[position]);
        }
    }
    let mut outputs = node.builder.emit_all(layer, &inputs, if node.kind == "LSTM" { 3 } else { 2 });
    if is_batch_first {
        outputs[0] = outputs[0].transpose(&[2, 0, 1, 3]);
        outputs[1..].iter_mut().for_each(|state| *state = swapped(*state));
    }
    Ok(node.set_all(&outputs))
}
