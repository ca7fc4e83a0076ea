//! Operators on strings, which count bytes and not characters.

use demitasse_runtime::{Arguments, Call, Example, Registry, Result, fail};
use demitasse_tensor::{Bool, ByteString, DType, Dim, Element, Tensor};

#[derive(Arguments)]
struct Length {
    #[default(3)]
    length: usize,
}

#[derive(Arguments)]
struct Prefix {
    #[default("")]
    prefix: Vec<u8>,
}

#[derive(Arguments)]
struct Suffix {
    #[default("")]
    suffix: Vec<u8>,
}

#[derive(Arguments)]
struct Text {
    #[default("")]
    text: Vec<u8>,
}

#[derive(Arguments)]
struct StringJoin {
    #[default(",")]
    delimiter: Vec<u8>,
    /// The value 0 joins each row, and 1 joins each column.
    #[default(0)]
    axis: usize,
}

/// A number with six significant digits, as C's `%g` writes it.
fn general_format(value: f64) -> String {
    let trimmed = |text: &str| {
        if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text.to_owned() }
    };
    let scientific = format!("{value:.5e}");
    match scientific.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((_, exponent @ -4..6)) => trimmed(&format!("{value:.*}", (5 - exponent) as usize)),
        Some((digits, exponent)) => format!("{}e{exponent:+03}", trimmed(digits)),
        None => scientific.to_lowercase(),
    }
}

fn as_strings(tensor: &Tensor) -> Result<Vec<ByteString>> {
    Ok(match tensor.dtype() {
        DType::String => tensor.to_vec()?,
        dtype if dtype.is_float() => tensor.to_f64s()?.into_iter().map(|value| general_format(value).into()).collect(),
        _ => tensor.cast(DType::I64)?.as_slice::<i64>()?.iter().map(|value| value.to_string().into()).collect(),
    })
}

impl StringJoin {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let strings = as_strings(call.tensor(0)?)?;
        let (count, width) = match (call.shape(0)?, self.axis) {
            (&[count], 0) => (count, 1),
            (&[count, width], 0) | (&[_, count @ width], 1) => (count, width),
            (shape, axis) => {
                fail!("the shape is {shape:?} and axis is {axis}, but that must be an axis of a vector or matrix")
            }
        };
        let joined = call.output::<ByteString>(0, [count])?;
        joined.iter_mut().for_each(Vec::clear);
        for (position, string) in strings.iter().enumerate() {
            let line = &mut joined[if self.axis == 0 { position / width } else { position % width }];
            line.extend(string.iter().chain(&self.delimiter));
        }
        Ok(())
    }
}

fn words(example: Example, shape: &[usize]) -> Example {
    example.values(shape, &["ab", "", "abcab", "cab"].map(ByteString::from))
}

/// Declares an operator that makes one element of each string. `argument` is a string that its example gives.
fn each_string<A: Arguments, T: Element>(
    ops: &Registry,
    name: &str,
    doc: &'static str,
    argument: Option<&'static str>,
    rule: fn(&A, &[u8]) -> T,
) {
    ops.declare_as::<A>(name, doc)
        .inputs("strings")
        .no_gradient()
        .shape(|_, facts| facts.set(0, T::DTYPE, facts.dims(0)?))
        .run(move |op, call| {
            let strings = call.input::<ByteString>(0)?;
            call.output(0, strings.shape)?
                .iter_mut()
                .zip(strings.data)
                .for_each(|(result, string)| *result = rule(op, string));
            Ok(())
        })
        .example(move |example| {
            argument.into_iter().fold(words(example, &[4]), |example, name| example.with(name, "ab"))
        });
}

pub(super) fn register(ops: &Registry) {
    each_string(ops, "StringPrefix", "The first `length` bytes of each string.", None, |op: &Length, string| {
        string[..op.length.min(string.len())].to_vec()
    });
    each_string(ops, "StringSuffix", "The last `length` bytes of each string.", None, |op: &Length, string| {
        string[string.len().saturating_sub(op.length)..].to_vec()
    });
    each_string(
        ops,
        "StringStartsWith",
        "Whether each string starts with `prefix`.",
        Some("prefix"),
        |op: &Prefix, string| Bool::from(string.starts_with(&op.prefix)),
    );
    each_string(
        ops,
        "StringEndsWith",
        "Whether each string ends with `suffix`.",
        Some("suffix"),
        |op: &Suffix, string| Bool::from(string.ends_with(&op.suffix)),
    );
    each_string(ops, "StringEquals", "Whether each string is `text`.", Some("text"), |op: &Text, string| {
        Bool::from(op.text == string)
    });

    ops.declare::<StringJoin>("Writes each row or column as one string, with `delimiter` after every element.")
        .no_gradient()
        .shape(|op, facts| facts.set(0, DType::String, [facts.dims(0)?.get(op.axis).copied().unwrap_or(Dim::UNKNOWN)]))
        .run(StringJoin::run)
        .example(|example| words(example, &[2, 2]).with("axis", 1).with("delimiter", "; "))
        .example(|example| example.values(&[2, 3], &[1.5f32, 100.0, 1e-5, -1234567.0, 0.0, 0.000_123_456_79]));
}
