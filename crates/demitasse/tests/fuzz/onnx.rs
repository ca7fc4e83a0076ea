//! The import, on the ONNX forms of the operators' examples with other nodes, attributes and constants.

use demitasse::Loader;
use demitasse_onnx::{Dialect, importable_operators};
use demitasse_proto::onnx::{AttributeProto, GraphProto, ModelProto, attribute_type};
use demitasse_proto::{Message, NetDef};
use demitasse_runtime::onnx::OPSET;
use demitasse_runtime::{Example, Result};
use demitasse_tensor::Tensor;
use rand::Rng;
use rand::seq::IndexedMutRandom;

use crate::bytes::mutated;
use crate::operators::examples;
use crate::{Random, change_list, float, fuzz, integer, pick, write_case};

fn feeds(example: &Example) -> Vec<(&str, Tensor)> {
    example.definition.input.iter().map(String::as_str).zip(example.inputs.iter().cloned()).collect()
}

fn exported(example: &Example) -> Result<ModelProto> {
    let net = NetDef { op: vec![example.definition.clone()], ..NetDef::default() };
    Ok(Loader::new()
        .load_bytes(b"", &net.encode())?
        .compiled()
        .lower(&feeds(example), Dialect::Onnx(OPSET))?
        .to_onnx(None)?
        .0)
}

fn change(random: &mut Random, graph: &mut GraphProto, kinds: &[impl ToString + Clone]) -> Option<()> {
    let node = graph.node.choose_mut(random)?;
    match random.random_range(0..8) {
        0..3 => {
            node.op_type = Some(pick(random, kinds).to_string());
            node.attribute.retain(|_| random.random_ratio(1, 4));
        }
        3 => {
            let other = graph.input.choose_mut(random)?.name.clone()?;
            change_list(random, &mut node.input, |_| other);
        }
        4 => node.attribute.push(AttributeProto {
            name: Some(pick(random, &["axis", "group", "blocksize", "k", "p", "num_outputs", "batch_dims"]).into()),
            i: Some(integer(random)),
            r#type: Some(attribute_type::INT),
            ..AttributeProto::default()
        }),
        5 => match node.attribute.choose_mut(random)? {
            AttributeProto { i: Some(value), .. } => *value = integer(random),
            AttributeProto { f: Some(value), .. } => *value = float(random),
            AttributeProto { ints, .. } => change_list(random, ints, integer),
        },
        6 => {
            let weight = graph.initializer.choose_mut(random)?;
            change_list(random, &mut weight.dims, integer);
        }
        _ => {
            let values = graph.initializer.choose_mut(random)?.raw_data.as_mut()?.as_chunks_mut().0;
            *values.choose_mut(random)? = integer(random).to_le_bytes();
        }
    }
    Some(())
}

#[test]
fn onnx_models() {
    let (examples, kinds) = (examples(), Vec::from_iter(importable_operators()));
    let samples: Vec<_> = examples.iter().filter_map(|example| Some((exported(example).ok()?, example))).collect();
    fuzz("onnx_models", 1000, |random, path| {
        let (mut model, example) = pick(random, &samples);
        for _ in 0..random.random_range(1..3) {
            change(random, model.graph.as_mut().unwrap(), &kinds);
        }
        if random.random_ratio(1, 5) {
            model.opset_import[0].version = Some(random.random_range(9..25));
        }
        let bytes = if random.random_ratio(1, 5) { mutated(random, &[model.encode()]) } else { model.encode() };
        write_case(path, bytes);
        demitasse::load(path)?.run(feeds(example)).map(drop)
    });
}
