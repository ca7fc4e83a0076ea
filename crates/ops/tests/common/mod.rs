//! Running one operator on small tensors.

use demitasse_ops::registry;
use demitasse_proto::OperatorDef;
use demitasse_runtime::{Operator, Result};
use demitasse_tensor::{DType, Tensor};

pub fn tensor(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_slice(shape, values).unwrap()
}

pub fn filled(shape: &[usize], value: f32) -> Tensor {
    tensor(shape, &vec![value; shape.iter().product()])
}

/// One, two, three and so on.
pub fn counting(shape: &[usize]) -> Tensor {
    tensor(shape, &(1..=shape.iter().product()).map(|value: usize| value as f32).collect::<Vec<_>>())
}

pub fn operator(kind: &str, inputs: usize, outputs: usize) -> OperatorDef {
    OperatorDef::new(kind, (0..inputs).map(|index| format!("x{index}")), (0..outputs).map(|index| format!("y{index}")))
}

pub fn evaluate(definition: OperatorDef, inputs: &[Tensor]) -> Result<Vec<Vec<f32>>> {
    let outputs = Operator::new(registry(), definition, None)?.evaluate(inputs.iter().cloned())?;
    Ok(outputs.iter().map(|output| output.as_tensor().unwrap().cast(DType::F32).unwrap().to_vec().unwrap()).collect())
}

#[track_caller]
pub fn expect(definition: OperatorDef, inputs: &[Tensor], wanted: &[&[f32]]) {
    let found = evaluate(definition, inputs).unwrap();
    let close = |(found, wanted): (&Vec<f32>, &&[f32])| {
        found.len() == wanted.len() && found.iter().zip(*wanted).all(|(found, wanted)| (found - wanted).abs() < 1e-4)
    };
    assert!(found.len() == wanted.len() && found.iter().zip(wanted).all(close), "{found:?} is not {wanted:?}");
}
