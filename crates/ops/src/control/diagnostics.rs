//! Operators that print, check and fail.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use demitasse_runtime::Port::{InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, Error, ErrorKind, Registry, Result, ensure, fail};
use demitasse_tensor::{ByteString, DType, Number, Tensor};

use crate::support::log_file::LogFile;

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
    #[state]
    log: LogFile,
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

/// The name of a type in C++, as Caffe2's log files have it.
fn cpp_name(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "float",
        DType::F64 => "double",
        DType::I32 => "int",
        DType::I64 => "long int",
        DType::U8 => "unsigned char",
        DType::String => "std::basic_string<char>",
        other => other.name(),
    }
}

fn print(op: &Print, call: &Call<'_>) -> Result<()> {
    ensure!(op.every_n > 0, "every_n is 0, but must be positive");
    if !op.runs.fetch_add(1, Relaxed).is_multiple_of(op.every_n) {
        return Ok(());
    }
    let name = call.name(0);
    let value = call.value(0)?;
    let limit = if op.limit == 0 { 1000 } else { op.limit };
    let elements = value.as_tensor().map(|tensor| first_elements(tensor, limit)).transpose()?.unwrap_or_default();
    match value.as_tensor() {
        Some(tensor) if op.to_file => {
            let dims: String = tensor.shape().iter().map(|size| format!("{size},")).collect();
            let heading = format!("Tensor {name} of type {}. Dims: ({dims})", cpp_name(tensor.dtype()));
            op.log.write_line(call, "log", &format!("{heading}: {}", elements.join(",")))
        }
        _ => {
            // A closed standard error is no reason to stop a net.
            _ = writeln!(std::io::stderr(), "{name} ({value}): {}", elements.join(", "));
            Ok(())
        }
    }
}

/// Fails unless all values of the first input are finite.
fn check_finite(call: &Call<'_>) -> Result<()> {
    let found = by_dtype!(call, 0, [f32, f64], T => {
        call.input::<T>(0)?.iter().map(|value| value.to_f64()).enumerate().find(|(_, value)| !value.is_finite())
    });
    match found {
        Some((position, value)) => fail!("element {position} of {:?} is {value}, but all must be finite", call.name(0)),
        None => Ok(()),
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>("EnforceFinite", "Fails if a value is infinite or not a number.")
        .outputs("")
        .impure()
        .no_gradient()
        .run(|(), call| check_finite(call));

    ops.declare_as::<()>("NanCheck", "A copy of the first input, which fails if a value is infinite or not a number.")
        .inputs("X, context?...")
        .run(|(), call| check_finite(call).and_then(|()| call.update_tensor(0, 0)).map(drop))
        .shape_like(&[0])
        .gradient(|gradient| gradient.add("NanCheck", &[OutGrad(0)], &[InGrad(0)]).map(drop))
        .example(|example| example.floats(&[3]));

    ops.declare::<Print>("Writes a blob to standard error, or to `BLOB.log`, on every `every_n`th run.")
        .outputs("")
        .writes_file_if("to_file")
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
        .alias("ThrowChildThreadException")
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
