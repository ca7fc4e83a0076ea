//! Reading an operator's arguments into a struct.

use std::cell::RefCell;

use demitasse_proto::{Argument, NetDef, OperatorDef};
use demitasse_tensor::DType;

use crate::{Declaration, Error, Result, data_type, nearest};

/// An operator's arguments, parsed once when its net is created. Derive it:
///
/// | On a field | Meaning |
/// |---|---|
/// | nothing | Required, unless the type is an `Option` or a `Vec` |
/// | `#[default(value)]` | Optional |
/// | `#[name("other")]` | The argument's name is not the field's |
/// | `#[flatten]` | The field is itself `Arguments` |
/// | `#[state]` | No argument: a cache or the like, made by `Default` |
///
/// Arguments that no field names are ignored, because real files carry many that mean nothing here. Where a person
/// typed them, [`Declaration::argument_warnings`] reports them.
pub trait Arguments: Sized + Send + Sync + 'static {
    /// The struct's name, which is the operator's name unless the declaration gives another.
    const NAME: &'static str;

    /// Reads the arguments of `definition`.
    fn parse(definition: &OperatorDef) -> Result<Self>;

    /// Lists the arguments for the reference.
    fn describe(list: &mut Vec<ArgumentInfo>);
}

impl Arguments for () {
    const NAME: &'static str = "";

    fn parse(_: &OperatorDef) -> Result<Self> {
        Ok(())
    }

    fn describe(_: &mut Vec<ArgumentInfo>) {}
}

/// One argument, as the reference shows it.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct ArgumentInfo {
    pub name: &'static str,
    pub kind: &'static str,
    pub default: Option<&'static str>,
    pub required: bool,
}

impl ArgumentInfo {
    /// Describes an argument of type `T`.
    pub fn of<T: FromArgument>(name: &'static str, default: Option<&'static str>) -> Self {
        Self { name, kind: T::KIND, default, required: default.is_none() && T::absent().is_none() }
    }
}

/// A type that one argument can hold.
pub trait FromArgument: Sized {
    /// A description of the type, which follows "must be" in an error.
    const KIND: &'static str;

    /// The value, or `None` if the argument holds something else.
    fn read(argument: &Argument) -> Option<Self>;

    /// The value when the argument is not given, if that is allowed.
    fn absent() -> Option<Self> {
        None
    }
}

thread_local! {
    /// The names that [`read_argument`] has been asked for, while [`Declaration::argument_warnings`] listens.
    static REQUESTED: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

impl Declaration {
    /// A warning for each argument of `definition` that the operator ignores, with the name that was likely meant.
    pub fn argument_warnings(&self, definition: &OperatorDef) -> Vec<String> {
        let mut known: Vec<_> = self.arguments().iter().map(|argument| argument.name.to_owned()).collect();
        let is_known = |known: &[String], argument: &Argument| known.iter().any(|name| name == argument.name());
        if self.takes_any_arguments || definition.arg.iter().all(|argument| is_known(&known, argument)) {
            return Vec::new();
        }
        // Which arguments exist can depend on others, as with the policies of `LearningRate`, so the parser is asked.
        REQUESTED.set(Some(Vec::new()));
        let is_valid = (self.parse)(definition).is_ok();
        let requested = REQUESTED.take().unwrap_or_default();
        if !is_valid {
            // The parser stopped early, and running the operator reports why.
            return Vec::new();
        }
        known.extend(requested);
        known.sort();
        known.dedup();

        let unknown = definition.arg.iter().filter(|argument| !is_known(&known, argument));
        let warning = |name: &str| format!("{} has no argument {name:?}, so it is ignored", self.name);
        unknown
            .map(|argument| format!("{}\nhelp: {}", warning(argument.name()), advice(argument.name(), &known)))
            .collect()
    }
}

/// The name that `wrong` is a slip or a longer form of, such as `pad` for `padding`, or else all names.
fn advice(wrong: &str, names: &[String]) -> String {
    let stems = names.iter().filter(|name| name.len() > 1 && wrong.starts_with(name.as_str()));
    match nearest(wrong, names).or_else(|| stems.max_by_key(|name| name.len()).cloned()) {
        Some(name) => format!("did you mean {name:?}?"),
        None if names.is_empty() => "it takes no arguments".into(),
        None => format!("its arguments are {}", names.join(", ")),
    }
}

/// The argument `name` of `definition`, or else `default`, or else an error.
pub fn read_argument<T: FromArgument>(definition: &OperatorDef, name: &str, default: Option<T>) -> Result<T> {
    REQUESTED.with_borrow_mut(|requested| {
        if let Some(requested) = requested {
            requested.push(name.into());
        }
    });
    match definition.argument(name) {
        Some(argument) => T::read(argument).ok_or_else(|| mismatch(argument, T::KIND)),
        None => default.ok_or_else(|| Error::new(format!("the argument {name:?} is missing; it must be {}", T::KIND))),
    }
}

fn mismatch(argument: &Argument, wanted: &str) -> Error {
    const MAX_SHOWN: usize = 8;
    let found = match argument {
        Argument { f: Some(value), .. } => format!("{value:?}"),
        Argument { i: Some(value), .. } => value.to_string(),
        Argument { s: Some(value), .. } => format!("{:?}", String::from_utf8_lossy(value)),
        Argument { ints, .. } if (1..=MAX_SHOWN).contains(&ints.len()) => format!("{ints:?}"),
        Argument { floats, .. } if (1..=MAX_SHOWN).contains(&floats.len()) => format!("{floats:?}"),
        _ if holds_nothing(argument) => "empty".into(),
        _ => "of another type".into(),
    };
    Error::new(format!("the argument {:?} is {found}, but must be {wanted}", argument.name()))
}

fn holds_nothing(argument: &Argument) -> bool {
    let Argument { f, i, s, n, floats, ints, strings, nets, .. } = argument;
    (f.is_none() && i.is_none() && s.is_none() && n.is_none())
        && (floats.is_empty() && ints.is_empty() && strings.is_empty() && nets.is_empty())
}

/// The integer that a float equals, if any. Python programs often pass `2.0` where `2` is wanted.
fn whole(value: f32) -> Option<i64> {
    (value.fract() == 0.0).then_some(value as i64)
}

fn text(bytes: &[u8]) -> Option<String> {
    String::from_utf8(bytes.to_vec()).ok()
}

macro_rules! from_argument {
    ($($type:ty, $kind:literal, $read:expr;)*) => {$(
        impl FromArgument for $type {
            const KIND: &'static str = $kind;

            fn read(argument: &Argument) -> Option<Self> {
                ($read as fn(&Argument) -> Option<Self>)(argument)
            }
        }
    )*};
}

from_argument! {
    i64, "an integer", |argument| argument.i.or_else(|| whole(argument.f?));
    i32, "a 32-bit integer", |argument| i64::read(argument)?.try_into().ok();
    usize, "an integer that is not negative", |argument| i64::read(argument)?.try_into().ok();
    bool, "0 or 1", |argument| i64::read(argument).map(|value| value != 0);
    f32, "a number", |argument| argument.f.or(argument.i.map(|value| value as f32));
    String, "a string", |argument| text(argument.s.as_ref()?);
    Vec<u8>, "a string", |argument| argument.s.clone();
    NetDef, "a net", |argument| argument.n.as_deref().cloned();
    Argument, "any value", |argument| Some(argument.clone());
    DType, "a TensorProto.DataType", |argument| match String::read(argument) {
        Some(name) => data_type::from_caffe2_name(&name),
        None => data_type::from_caffe2(i32::read(argument)?),
    };
}

impl<T: FromArgument> FromArgument for Option<T> {
    const KIND: &'static str = T::KIND;

    fn read(argument: &Argument) -> Option<Self> {
        T::read(argument).map(Some)
    }

    fn absent() -> Option<Self> {
        Some(None)
    }
}

macro_rules! from_list {
    ($($type:ty, $kind:literal, $read:expr;)*) => {$(
        impl FromArgument for Vec<$type> {
            const KIND: &'static str = $kind;

            fn read(argument: &Argument) -> Option<Self> {
                let list = ($read as fn(&Argument) -> Option<Self>)(argument)?;
                if list.is_empty() && !holds_nothing(argument) { Some(vec![<$type>::read(argument)?]) } else { Some(list) }
            }

            fn absent() -> Option<Self> {
                Some(Vec::new())
            }
        }
    )*};
}

from_list! {
    i64, "a list of integers", |argument| {
        argument.ints.iter().map(|&value| Some(value)).chain(argument.floats.iter().map(|&value| whole(value))).collect()
    };
    usize, "a list of integers that are not negative", |argument| {
        Vec::<i64>::read(argument)?.into_iter().map(|value| value.try_into().ok()).collect()
    };
    f32, "a list of numbers", |argument| {
        Some(argument.floats.iter().copied().chain(argument.ints.iter().map(|&value| value as f32)).collect())
    };
    String, "a list of strings", |argument| argument.strings.iter().map(|bytes| text(bytes)).collect();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(crate::Arguments, Debug, PartialEq)]
    struct Sample {
        size: usize,
        #[default(0.5)]
        ratio: f32,
        #[default("NCHW")]
        order: String,
        #[name("type")]
        kind: Option<DType>,
        axes: Vec<i64>,
    }

    #[test]
    fn fields_come_from_arguments_or_defaults() {
        let bare = OperatorDef::new("Sample", ["x"], ["y"]);
        let full = bare.clone().with("size", 2.0f32).with("type", 10).with("axes", -1).with("engine_hint", "any");
        let wanted = Sample { size: 2, ratio: 0.5, order: "NCHW".into(), kind: Some(DType::I64), axes: vec![-1] };
        assert_eq!(Sample::parse(&full).unwrap(), wanted);
        assert!(Sample::parse(&bare).unwrap_err().to_string().contains("\"size\" is missing"));
        assert!(Sample::parse(&bare.with("size", -3)).unwrap_err().to_string().contains("\"size\" is -3"));
    }
}
