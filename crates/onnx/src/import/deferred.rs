//! A node whose rule needs a rank or a size that only the run will tell, as after a `Squeeze` without axes.
//!
//! It stays in the graph as one operator that holds the node, and applies the rule once the inputs are known.

use std::sync::Once;

use demitasse_ops::compose::{self, Builder, Val, op};
use demitasse_ops::roles::DeclareRoles;
use demitasse_proto::onnx::NodeProto;
use demitasse_proto::{Argument, Message, OperatorDef};
use demitasse_runtime::{Arguments, Error, Fact, Result};

use super::node::Node;
use super::rules;

const KIND: &str = "onnx::Deferred";

#[derive(Arguments)]
struct Deferred {
    /// The serialized `NodeProto`.
    node: Vec<u8>,
    opset: i64,
}

impl Deferred {
    fn decompose<'b>(&self, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        let proto = NodeProto::decode(&self.node)?;
        let mut given = inputs.iter().copied();
        let operands = proto.input.iter().map(|name| if name.is_empty() { None } else { given.next() }).collect();
        let builder = inputs[0].builder;
        let external =
            &|location: &str, _, _, _: &[usize]| Err(Error::new(format!("its data in {location:?} is not loaded")));
        let outputs = rules::apply(Node::new(builder, self.opset, external, operands, proto))?;
        Ok(outputs.into_iter().map(|output| output.unwrap_or_else(|| builder.nothing())).collect())
    }

    fn output_facts(&self, inputs: &[&Fact]) -> Result<Vec<Fact>> {
        let builder = Builder::new("output");
        let values: Vec<_> = inputs.iter().map(|&fact| builder.input("input", fact.clone())).collect();
        let outputs = self.decompose(&values)?;
        let facts = outputs.iter().map(|output| output.fact()).collect();
        builder.finish([])?;
        Ok(facts)
    }
}

fn declare() {
    demitasse_ops::registry()
        .declare_as::<Deferred>(KIND, "An ONNX node that is translated when the shapes of its inputs are known.")
        .inputs("X...")
        .outputs("Y...")
        .run(|op, call| compose::run(Deferred::decompose, op, call))
        .shape(|op, facts| {
            let inputs = (0..facts.input_count()).map(|input| facts.input(input)).collect::<Result<Vec<_>>>()?;
            inputs.iter().try_for_each(|fact| fact.known_dims().map(drop))?;
            let mut found = op.output_facts(&inputs)?.into_iter().enumerate();
            found.try_for_each(|(output, fact)| facts.set_fact(output, fact))
        })
        .decomposition(Deferred::decompose);
}

/// The operator that stands for a node.
pub(super) fn operator(node: &NodeProto, opset: i64) -> OperatorDef {
    static DECLARED: Once = Once::new();
    DECLARED.call_once(declare);
    let mut definition = op(KIND).with("opset", opset);
    definition.arg.push(Argument { name: Some("node".into()), s: Some(node.encode()), ..Argument::default() });
    definition
}
