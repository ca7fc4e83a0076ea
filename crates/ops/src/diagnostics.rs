//! Operators that print, check and fail.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use demitasse_runtime::{Arguments, Call, Error, ErrorKind, Registry, Result, ensure};
use demitasse_tensor::{ByteString, DType, Tensor};

#[derive(Arguments)]
struct Print {
    /// How many elements to show. Zero stands for a thousand.
    #[default(0)]
    limit: usize,
    #[default(1)]
    every_n: usize,
    #[default(false)]
    to_file: bool,
    #[state]
    runs: AtomicUsize,
}

#[derive(Arguments)]
struct Assert {
    error_msg: Option<String>,
}

#[derive(Arguments)]
struct ThrowException {
    message: Option<String>,
}

fn first_elements(tensor: &Tensor, limit: usize) -> Result<Vec<String>> {
    let shown = tensor.reshaped(&[tensor.len()])?.narrow(0, 0, limit.min(tensor.len()))?;
    Ok(match shown.dtype() {
        DType::String => {
            shown.as_slice::<ByteString>()?.iter().map(|text| String::from_utf8_lossy(text).into()).collect()
        }
        DType::F64 => shown.as_slice::<f64>()?.iter().map(f64::to_string).collect(),
        dtype if dtype.is_float() => shown.cast(DType::F32)?.as_slice::<f32>()?.iter().map(f32::to_string).collect(),
        _ => shown.cast(DType::I64)?.as_slice::<i64>()?.iter().map(i64::to_string).collect(),
    })
}

fn print(op: &Print, call: &Call<'_>) -> Result<()> {
    ensure!(op.every_n > 0, "every_n is 0, but must be positive");
    if op.to_file {
        return Err(Error::unsupported("to_file is not supported").help("leave it out to print to standard error"));
    }
    if op.runs.fetch_add(1, Relaxed).is_multiple_of(op.every_n) {
        let (value, limit) = (call.value(0)?, if op.limit == 0 { 1000 } else { op.limit });
        let elements = value.as_tensor().map(|tensor| first_elements(tensor, limit)).transpose()?.unwrap_or_default();
        // A closed standard error is no reason to stop a net.
        _ = writeln!(std::io::stderr(), "{} ({value}): {}", call.name(0), elements.join(", "));
    }
    Ok(())
}

pub(crate) fn register(ops: &Registry) {
    ops.declare::<Print>("Writes a blob to standard error, on every `every_n`th run.")
        .outputs("")
        .impure()
        .no_gradient()
        .run(print);

    ops.declare::<Assert>("Fails unless every element is true, or not zero.").outputs("").impure().no_gradient().run(
        |op, call| {
            let Some(position) = call.tensor(0)?.to_f64s()?.iter().position(|&value| value == 0.0) else {
                return Ok(());
            };
            let error = Error::new(format!("Assert failed for element {position} of {:?}", call.name(0)));
            Err(op.error_msg.iter().fold(error, Error::note))
        },
    );

    ops.declare::<ThrowException>("Ends the run with an error.")
        .inputs("")
        .outputs("")
        .impure()
        .run(|op, _| Err(Error::new(op.message.as_deref().unwrap_or("it always raises an error"))));

    ops.declare_as::<()>("Fail", "Reports failure, which `RunNet` with `allow_fail` returns as false.")
        .inputs("")
        .outputs("")
        .impure()
        .run(|_, _| Err(Error::of_kind(ErrorKind::Failed, "it always fails")));
}
