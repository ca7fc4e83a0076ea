//! ONNX's integers of 2 and 4 bits, which the graph holds as bytes.

use std::collections::HashMap;

use demitasse_proto::onnx::{AttributeProto, GraphProto};
use demitasse_runtime::{Error, Result};
use demitasse_tensor::{DType, Tensor};

/// The nodes that give the same for these integers as for bytes of the same values, and give integers of that type.
const MOVING: &[&str] = &["Flatten", "Gather", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"];
/// The same, for nodes that give another type.
const READING: &[&str] = &["Cast", "DequantizeLinear", "GatherBlockQuantized", "Shape", "Size"];

/// The flag that a `GatherBlockQuantized` gets if its table has one of these types.
pub(super) const HAS_SMALL_INTEGERS: &str = "has small integers";

#[derive(Clone, Copy)]
pub(super) struct SmallInteger {
    pub bits: usize,
    is_signed: bool,
}

impl SmallInteger {
    /// The type of this number, if it is one of these.
    pub fn of(code: i64) -> Option<Self> {
        const TYPES: [(i64, usize, bool); 4] = [(21, 4, false), (22, 4, true), (25, 2, false), (26, 2, true)];
        TYPES.iter().find(|row| row.0 == code).map(|&(_, bits, is_signed)| Self { bits, is_signed })
    }

    /// The type of byte that holds one.
    pub fn dtype(self) -> DType {
        if self.is_signed { DType::I8 } else { DType::U8 }
    }

    pub fn limits(self) -> [f32; 2] {
        let count = f32::from(1_u8 << self.bits);
        if self.is_signed { [-count / 2.0, count / 2.0 - 1.0] } else { [0.0, count - 1.0] }
    }

    /// Gives each integer a byte of its own. The first lies in the lowest bits.
    pub fn widen(self, bytes: &[u8], shape: &[usize]) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(self.dtype(), shape)?;
        let spare = 8 - self.bits;
        for (values, byte) in tensor.as_mut_bytes()?.chunks_mut(8 / self.bits).zip(bytes) {
            for (index, value) in values.iter_mut().enumerate() {
                let highest = byte << (spare - index * self.bits);
                *value = if self.is_signed { (highest as i8 >> spare) as u8 } else { highest >> spare };
            }
        }
        Ok(tensor)
    }
}

/// States the type of each `QuantizeLinear` that gives such integers, and refuses the nodes that would mistake them for
/// bytes. `outer` has the types of those in the graphs around this one.
pub(super) fn resolve(graph: &mut GraphProto, outer: &HashMap<String, i64>) -> Result<()> {
    let is_small = |code: &i64| SmallInteger::of(*code).is_some();
    let weights = graph.initializer.iter().map(|weight| (&weight.name, weight.data_type));
    let inputs = graph
        .input
        .iter()
        .map(|input| (&input.name, input.r#type.as_ref().and_then(|kind| kind.tensor_type.as_ref()?.elem_type)));
    let mut types = outer.clone();
    for (name, code) in weights.chain(inputs) {
        types.extend(name.clone().zip(code.map(i64::from).filter(is_small)));
    }

    for node in &mut graph.node {
        let kind = node.op_type.as_deref().unwrap_or_default();
        let type_of = |input: usize| types.get(node.input.get(input)?).copied();
        let attribute = |name: &str| node.attribute.iter().find(|attribute| attribute.name.as_deref() == Some(name));
        let result = match kind {
            "Constant" => attribute("value").and_then(|value| value.t.as_ref()?.data_type).map(i64::from),
            "QuantizeLinear" => type_of(2).or(attribute("output_dtype").and_then(|attribute| attribute.i)),
            _ if MOVING.contains(&kind) => type_of(0),
            _ if READING.contains(&kind) => None,
            _ => match node.input.iter().find(|input| types.contains_key(*input)) {
                Some(input) => {
                    return Err(Error::unsupported(format!(
                        "{kind} cannot be imported for {input:?}, which has under 8 bits"
                    )));
                }
                None => None,
            },
        };
        if kind == "GatherBlockQuantized" && type_of(0).is_some() {
            let name = Some(HAS_SMALL_INTEGERS.into());
            node.attribute.push(AttributeProto { name, i: Some(1), ..AttributeProto::default() });
        }
        if let Some(code) = result.filter(is_small) {
            types.extend(node.output.first().map(|output| (output.clone(), code)));
            if kind == "QuantizeLinear" {
                let name = Some("output_dtype".into());
                node.attribute.retain(|attribute| attribute.name != name);
                node.attribute.push(AttributeProto { name, i: Some(code), ..AttributeProto::default() });
            }
        }
        for inner in node.attribute.iter_mut().flat_map(|attribute| &mut attribute.g) {
            resolve(inner, &types)?;
        }
    }
    Ok(())
}
