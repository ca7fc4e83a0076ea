//! Writing blobs to a database.

use std::collections::HashSet;
use std::ops::Range;

use demitasse_formats::database::Writer;
use demitasse_proto::{Message, SerializationOptions, float_format, string_to_bytes};
use demitasse_runtime::{
    ArgumentInfo, Arguments, Error, OperatorDef, Registry, Result, Value, WorkspaceCall, ensure, fail, interrupt,
    read_argument, saved,
};
use demitasse_tensor::{ByteString, DType, Tensor};
use regex_lite::Regex;

use super::{CHUNK_SEPARATOR, Location, RANDOM_STATE, feed_all, file_error, strip};
use crate::support::roles::DeclareRoles;

const DEFAULT_CHUNK: usize = 1_000_000;

/// How one blob is saved.
#[derive(Clone, Copy)]
struct Format {
    /// The number of elements in a chunk.
    chunk_size: usize,
    as_bfloat16: bool,
}

impl Format {
    /// The chunks of a tensor. Even an empty tensor has one.
    fn chunks(self, count: usize) -> impl Iterator<Item = Range<usize>> {
        (0..count.max(1))
            .step_by(self.chunk_size)
            .map(move |start| start..count.min(start.saturating_add(self.chunk_size)))
    }
}

/// The format of each blob, by its name.
struct Formats {
    /// Patterns of names, each with a format. The first pattern that matches decides.
    rules: Vec<(Option<Regex>, Format)>,
    otherwise: Format,
}

impl Arguments for Formats {
    const NAME: &'static str = "";

    fn parse(definition: &OperatorDef) -> Result<Self> {
        // The argument and the options give 0 and -1 opposite meanings.
        let chunk_size = match read_argument(definition, "chunk_size", Some(-1i64))? {
            ..0 => DEFAULT_CHUNK,
            0 => usize::MAX,
            size => size as usize,
        };
        let options = SerializationOptions::decode(&read_argument(definition, "options", Some(Vec::<u8>::new()))?)?;
        let rules = options.options.into_iter().map(|option| {
            let pattern = option.blob_name_regex.filter(|pattern| !pattern.is_empty()).map(|pattern| {
                Regex::new(&format!("^(?:{pattern})$"))
                    .map_err(|problem| Error::new(format!("blob_name_regex is {pattern:?}: {problem}")))
            });
            let chunk_size = match option.chunk_size.unwrap_or(0) {
                ..0 => usize::MAX,
                0 => DEFAULT_CHUNK,
                size => size as usize,
            };
            let as_bfloat16 = option.float_format == Some(float_format::FLOAT_BFLOAT16);
            Ok((pattern.transpose()?, Format { chunk_size, as_bfloat16 }))
        });
        Ok(Self { rules: rules.collect::<Result<_>>()?, otherwise: Format { chunk_size, as_bfloat16: false } })
    }

    fn describe(list: &mut Vec<ArgumentInfo>) {
        list.push(ArgumentInfo::of::<i64>("chunk_size", Some("-1")));
        list.push(ArgumentInfo::of::<Option<Vec<u8>>>("options", None));
    }
}

impl Formats {
    fn of(&self, name: &str) -> Format {
        let rule = self.rules.iter().find(|(pattern, _)| pattern.as_ref().is_none_or(|pattern| pattern.is_match(name)));
        rule.map_or(self.otherwise, |(_, format)| *format)
    }
}

#[derive(Arguments)]
struct Save {
    db: String,
    db_type: String,
    #[flatten]
    location: Location,
    #[default("")]
    strip_prefix: String,
    blob_name_overrides: Vec<String>,
    /// Whether to save the generators of the operators that have a `random_seed`. By default only `Checkpoint` does.
    random_state: Option<bool>,
    #[flatten]
    formats: Formats,
}

impl Save {
    fn names<'a>(&'a self, inputs: &'a [String]) -> Result<Vec<&'a str>> {
        let names: Vec<_> = match self.blob_name_overrides.len() {
            0 => inputs.iter().map(|name| strip(name, &self.strip_prefix)).collect(),
            count => {
                ensure!(count == inputs.len(), "there are {count} blob_name_overrides for {} inputs", inputs.len());
                ensure!(self.strip_prefix.is_empty(), "strip_prefix and blob_name_overrides cannot both be given");
                self.blob_name_overrides.iter().map(String::as_str).collect()
            }
        };
        let mut seen = HashSet::new();
        for name in &names {
            ensure!(*name != RANDOM_STATE, "the name {name:?} is kept for the state of the random generators");
            ensure!(seen.insert(name), "two blobs would be saved as {name:?}");
            ensure!(!name.contains(CHUNK_SEPARATOR), "{name:?} could not be loaded: {CHUNK_SEPARATOR:?} ends a name");
        }
        Ok(names)
    }

    fn write(&self, call: &WorkspaceCall<'_>, db: &str, random_state_by_default: bool) -> Result<()> {
        let names = self.names(&call.definition.input)?;
        let interrupt = interrupt::current();
        let mut writer = Writer::create(&self.db_type, &self.location.path(call, db)).map_err(file_error)?;
        let mut put = |key: &str, value: Vec<u8>| {
            interrupt.check()?;
            writer.put(&string_to_bytes(key), value).map_err(file_error)
        };
        for (name, blob) in names.into_iter().zip(call.inputs) {
            match blob.fetch_value()? {
                Value::Tensor(tensor) => {
                    let format = self.formats.of(name);
                    let tensor = tensor.contiguous()?;
                    for (number, elements) in format.chunks(tensor.len()).enumerate() {
                        let chunk = saved::chunk_to_proto(name, &tensor, elements, format.as_bfloat16)
                            .map_err(|error| error.within(format_args!("{name:?}")))?;
                        put(&format!("{name}{CHUNK_SEPARATOR}{number}"), chunk.encode())?;
                    }
                }
                other => put(name, saved::value_to_proto(name, &other)?.encode())?,
            }
        }
        if self.random_state.unwrap_or(random_state_by_default)
            && let Some(state) = call.workspace.generators().save()
        {
            let proto = saved::value_to_proto(RANDOM_STATE, &state.into())?;
            put(&format!("{RANDOM_STATE}{CHUNK_SEPARATOR}0"), proto.encode())?;
        }
        writer.finish().map_err(file_error)
    }
}

#[derive(Arguments)]
struct Checkpoint {
    #[flatten]
    save: Save,
    #[default(1)]
    every: i64,
}

impl Checkpoint {
    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        ensure!(self.every > 0, "every is {}, but must be positive", self.every);
        let name = &call.definition.input[0];
        let counter = call.inputs[0].fetch(name)?;
        let Ok(&[iteration]) = counter.as_slice::<i64>() else {
            fail!("{name:?} is {counter}, but one int64 is wanted")
        };
        if iteration % self.every == 0 {
            self.save.write(call, &numbered(&self.save.db, iteration)?, true)
        } else {
            Ok(())
        }
    }
}

/// Fills in a pattern such as `step_%05d.db`.
fn numbered(pattern: &str, number: i64) -> Result<String> {
    let Some((before, rest)) = pattern.split_once('%') else { return Ok(pattern.into()) };
    let (digits, rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    let after = rest.trim_start_matches('l').strip_prefix(['d', 'i', 'u']).filter(|after| !after.contains('%'));
    let (Some(after), Ok(width)) = (after, format!("0{digits}").parse::<u8>().map(usize::from)) else {
        fail!("db is {pattern:?}, but may hold only one % and that for a number, as in %d or %05d");
    };
    Ok(if digits.starts_with('0') {
        format!("{before}{number:0width$}{after}")
    } else {
        format!("{before}{number:width$}{after}")
    })
}

#[derive(Arguments)]
struct BlobNames {
    #[default(true)]
    include_shared: bool,
}

impl BlobNames {
    fn list(&self, call: &WorkspaceCall<'_>) -> (Vec<String>, Tensor) {
        let names = if self.include_shared { call.workspace.blob_names() } else { call.workspace.local_blob_names() };
        let strings: Vec<ByteString> = names.iter().map(|name| string_to_bytes(name).into()).collect();
        (names, Tensor::vector(&strings))
    }
}

#[derive(Arguments)]
struct EstimateAllBlobSizes {
    #[flatten]
    names: BlobNames,
    #[flatten]
    formats: Formats,
}

impl EstimateAllBlobSizes {
    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        let (names, listed) = self.names.list(call);
        // The outputs are among the blobs, so they take their shapes first.
        feed_all(call.outputs, [listed, Tensor::zeros(DType::I64, &[names.len()])?])?;
        let sizes = names.iter().map(|name| Ok(self.estimate(name, &call.workspace.blob(name)?.fetch_value()?) as i64));
        call.outputs[1].feed(Tensor::vector(&sizes.collect::<Result<Vec<_>>>()?))
    }

    /// The size of a blob once it is saved, or zero if it cannot be.
    fn estimate(&self, name: &str, value: &Value) -> usize {
        const CHUNK_OVERHEAD: usize = 50;
        const TYPICAL_STRING: usize = 50;
        let (Some(tensor), format) = (value.as_tensor(), self.formats.of(name)) else {
            return saved::value_to_proto(name, value).map_or(0, |proto| proto.encode().len());
        };
        // Narrow types are stored as varints.
        let element_size = match tensor.dtype() {
            DType::String => TYPICAL_STRING,
            DType::F32 if format.as_bfloat16 => 2,
            DType::U16 | DType::I16 | DType::F16 => 3,
            DType::U8 | DType::I8 => 2,
            other => other.size(),
        };
        format.chunks(tensor.len()).count() * (name.len() + CHUNK_OVERHEAD) + tensor.len() * element_size
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Save>("Writes blobs to a database, which replaces any old one only once it is complete.")
        .inputs("blobs...")
        .outputs("")
        .needs_trust()
        .no_gradient()
        .run_in_workspace(|op, call| op.write(call, &op.db, false));

    ops.declare::<Checkpoint>("`Save` in each iteration that `every` divides. A `%d` in `db` stands for its number.")
        .alias("Snapshot")
        .inputs("iteration, blobs?...")
        .outputs("")
        .needs_trust()
        .no_gradient()
        .run_in_workspace(Checkpoint::run);

    ops.declare_as::<BlobNames>(
        "GetAllBlobNames",
        "The names of the workspace's blobs, and with `include_shared` of its parents'.",
    )
    .inputs("")
    .outputs("names")
    .no_gradient()
    .whole_workspace_if(|_| true)
    .run_in_workspace(|op, call| call.outputs[0].feed(op.list(call).1));

    ops.declare::<EstimateAllBlobSizes>(
        "The names of the workspace's blobs, and about how many bytes `Save` needs for each.",
    )
    .inputs("")
    .outputs("names, sizes")
    .whole_workspace_if(|_| true)
    .run_in_workspace(EstimateAllBlobSizes::run);
}
