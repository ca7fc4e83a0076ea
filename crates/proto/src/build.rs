//! Short ways to write and read operators and arguments.

use crate::{Argument, NetDef, OperatorDef, string_to_bytes};

impl NetDef {
    /// The net's name, which is empty if it has none.
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }
}

impl OperatorDef {
    pub fn new(
        kind: &str,
        inputs: impl IntoIterator<Item = impl Into<String>>,
        outputs: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            r#type: Some(kind.to_owned()),
            input: inputs.into_iter().map(Into::into).collect(),
            output: outputs.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }

    /// The operator's type, such as `Conv`.
    pub fn kind(&self) -> &str {
        self.r#type.as_deref().unwrap_or_default()
    }

    pub fn argument(&self, name: &str) -> Option<&Argument> {
        self.arg.iter().find(|argument| argument.name() == name)
    }

    /// Sets an argument, in place of any that has the same name.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl ArgumentValue) -> Self {
        let argument = Argument::new(name, value);
        match self.arg.iter_mut().find(|argument| argument.name() == name) {
            Some(existing) => *existing = argument,
            None => self.arg.push(argument),
        }
        self
    }
}

impl Argument {
    pub fn new(name: &str, value: impl ArgumentValue) -> Self {
        let mut argument = Self { name: Some(name.to_owned()), ..Self::default() };
        value.store(&mut argument);
        argument
    }

    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }
}

/// What an [`Argument`] can hold: a number, a string, a net, or a list of one of them.
pub trait ArgumentValue {
    fn store(self, argument: &mut Argument);
}

/// What a list in an [`Argument`] can hold.
pub trait ArgumentElement {
    fn append(self, argument: &mut Argument);
}

macro_rules! argument_values {
    ($($type:ty => $single:ident, $list:ident, |$value:ident| $convert:expr;)*) => {$(
        impl ArgumentValue for $type {
            fn store(self, argument: &mut Argument) {
                let $value = self;
                argument.$single = Some($convert.into());
            }
        }

        impl ArgumentElement for $type {
            fn append(self, argument: &mut Argument) {
                let $value = self;
                argument.$list.push($convert.into());
            }
        }
    )*};
}

argument_values! {
    bool => i, ints, |value| value;
    i32 => i, ints, |value| value;
    i64 => i, ints, |value| value;
    usize => i, ints, |value| value as i64;
    f32 => f, floats, |value| value;
    &str => s, strings, |value| string_to_bytes(value);
    String => s, strings, |value| string_to_bytes(&value);
    NetDef => n, nets, |value| value;
}

impl<T: ArgumentElement> ArgumentValue for Vec<T> {
    fn store(self, argument: &mut Argument) {
        self.into_iter().for_each(|value| value.append(argument));
    }
}

impl<T: ArgumentElement, const N: usize> ArgumentValue for [T; N] {
    fn store(self, argument: &mut Argument) {
        self.into_iter().for_each(|value| value.append(argument));
    }
}

impl<T: ArgumentElement + Clone> ArgumentValue for &[T] {
    fn store(self, argument: &mut Argument) {
        self.iter().cloned().for_each(|value| value.append(argument));
    }
}

impl<T: ArgumentElement + Clone> ArgumentValue for &Vec<T> {
    fn store(self, argument: &mut Argument) {
        self.as_slice().store(argument);
    }
}

impl<T: ArgumentElement + Clone, const N: usize> ArgumentValue for &[T; N] {
    fn store(self, argument: &mut Argument) {
        self.as_slice().store(argument);
    }
}
