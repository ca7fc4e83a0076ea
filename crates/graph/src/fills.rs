//! Weights as the operators of an init net.

use demitasse_proto::{Argument, OperatorDef};
use demitasse_runtime::{Error, Result, Value, data_type};
use demitasse_tensor::{DType, Tensor};

/// The operators that give a blob this value.
pub fn fill_operators(name: &str, value: &Value) -> Result<Vec<OperatorDef>> {
    let unwritable = || Error::unsupported(format!("{name:?} holds {value}, which no init net can"));
    let (tensor, quantization) = value.parts().ok_or_else(unwritable)?;
    let named = Argument { name: Some("values".into()), ..Argument::default() };
    let floats = |tensor: &Tensor| tensor.cast(DType::F32)?.to_vec().map(|floats| Argument { floats, ..named.clone() });
    let ints = |tensor: &Tensor| tensor.cast(DType::I64)?.to_vec().map(|ints| Argument { ints, ..named.clone() });
    let (kind, values, needs_cast) = match (tensor.dtype(), quantization) {
        (DType::U8, Some(_)) => ("Int8GivenTensorFill", Argument { s: Some(tensor.to_vec()?), ..named }, false),
        (DType::I32, Some(_)) => ("Int8GivenIntTensorFill", ints(tensor)?, false),
        (DType::F32, _) => ("GivenTensorFill", floats(tensor)?, false),
        (DType::F16, _) => ("GivenTensorFill", floats(tensor)?, true),
        // An argument holds only float32.
        (DType::F64, _) if tensor.cast(DType::F32)?.cast(DType::F64)? == *tensor => {
            ("GivenTensorDoubleFill", floats(tensor)?, false)
        }
        (DType::I32, _) => ("GivenTensorIntFill", ints(tensor)?, false),
        (DType::I8 | DType::I16 | DType::U16, _) => ("GivenTensorIntFill", ints(tensor)?, true),
        (DType::I64, _) => ("GivenTensorInt64Fill", ints(tensor)?, false),
        (DType::Bool, _) => ("GivenTensorBoolFill", ints(tensor)?, false),
        (DType::String, _) => ("GivenTensorStringFill", Argument { strings: tensor.to_vec()?, ..named }, false),
        (DType::U8, _) => {
            ("GivenTensorByteStringToUInt8Fill", Argument { strings: vec![tensor.to_vec()?], ..named }, false)
        }
        _ => return Err(unwritable()),
    };
    let shape: Vec<_> = tensor.shape().iter().map(|&size| size as i64).collect();
    let mut fill = OperatorDef::new(kind, [""; 0], [name]).with("shape", shape);
    fill.arg.push(values);
    if let Some(quantization) = quantization {
        fill = fill.with("Y_scale", quantization.scale).with("Y_zero_point", quantization.zero_point);
    }
    let cast = data_type::to_caffe2(tensor.dtype()).filter(|_| needs_cast).map(|code| match tensor.dtype() {
        DType::F16 => OperatorDef::new("FloatToHalf", [name], [name]),
        _ => OperatorDef::new("Cast", [name], [name]).with("to", code),
    });
    Ok([fill].into_iter().chain(cast).collect())
}
