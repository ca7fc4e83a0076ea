//! The fields of one message of a `.prototxt`, which are taken out as they are read.

use std::cell::RefCell;
use std::str::FromStr;

use demitasse_proto::{TextMessage, TextValue};
use demitasse_runtime::{Error, Result, fail};

/// Fields that only training or the choice of a library depends on.
const WITHOUT_EFFECT: &[&str] = &[
    "bias_filler",
    "blob_share_mode",
    "blobs_lr",
    "engine",
    "filler",
    "force_nd_im2col",
    "loss_weight",
    "moving_average_fraction",
    "param",
    "phase",
    "propagate_down",
    "stable_prod_grad",
    "weight_decay",
    "weight_filler",
];

#[derive(Default)]
pub(crate) struct Fields(RefCell<Vec<(String, TextValue)>>);

impl From<TextMessage> for Fields {
    fn from(message: TextMessage) -> Self {
        Self(message.0.into())
    }
}

impl Fields {
    fn take(&self, name: &str) -> Vec<TextValue> {
        self.0.borrow_mut().extract_if(.., |(field, _)| field == name).map(|(_, value)| value).collect()
    }

    /// The values of a repeated field of numbers, strings or names.
    pub fn all<T: FromStr>(&self, name: &str) -> Result<Vec<T>> {
        let wanted = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
        let parse = |value: TextValue| match value {
            // A float may end in `f`.
            TextValue::Word(text) => text.parse().or_else(|_| text.trim_end_matches('f').parse()).map_err(|_| text),
            TextValue::String(text) => text.parse().map_err(|_| text),
            TextValue::Message(_) => Err("{...}".into()),
        };
        let mismatch = |found: String| Error::new(format!("{name:?} is {found:.40}, but a {wanted} is wanted"));
        self.take(name).into_iter().map(|value| parse(value).map_err(mismatch)).collect()
    }

    /// The value of a field that may be left out.
    pub fn optional<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let mut values = self.all(name)?;
        if values.len() > 1 {
            fail!("{name:?} is given {} times, but one value is wanted", values.len());
        }
        Ok(values.pop())
    }

    pub fn get<T: FromStr>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.optional(name)?.unwrap_or(default))
    }

    pub fn required<T: FromStr>(&self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| Error::new(format!("{name:?} is missing")))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        match self.optional::<String>(name)?.as_deref() {
            None => Ok(default),
            Some("true" | "True" | "t" | "1") => Ok(true),
            Some("false" | "False" | "f" | "0") => Ok(false),
            Some(other) => fail!("{name:?} is {other:.40}, but true or false is wanted"),
        }
    }

    /// The value of an enumeration whose names are listed in the order of their numbers.
    pub fn choice(&self, name: &str, choices: &[&'static str]) -> Result<Option<&'static str>> {
        let Some(given) = self.optional::<String>(name)? else { return Ok(None) };
        let by_number = given.parse::<usize>().ok().and_then(|number| choices.get(number));
        match by_number.or_else(|| choices.iter().find(|choice| **choice == given)) {
            Some(choice) => Ok(Some(choice)),
            None => fail!("{name:?} is {given:.40}, but one of {choices:?} is wanted"),
        }
    }

    /// The values of a repeated field of messages.
    pub fn messages(&self, name: &str) -> Result<Vec<Self>> {
        let as_fields = |value: TextValue| match value {
            TextValue::Message(message) => Ok(message.into()),
            _ => fail!("{name:?} is a single value, but fields in braces are wanted"),
        };
        self.take(name).into_iter().map(as_fields).collect()
    }

    /// A field that is one message. If it is given in several parts they are merged, as protobuf does.
    pub fn message(&self, name: &str) -> Result<Self> {
        let fields = self.messages(name)?.into_iter().flat_map(|part| part.0.into_inner());
        Ok(Self(RefCell::new(fields.collect())))
    }

    /// Drops the fields that have not been read.
    pub fn ignore_the_rest(&self) {
        self.0.take();
    }

    /// Fails if a field that could change the result has not been read.
    pub fn finish(&self) -> Result<()> {
        let mut unread: Vec<_> = self.0.take().into_iter().map(|(name, _)| name).collect();
        unread.retain(|name| !WITHOUT_EFFECT.contains(&name.as_str()));
        unread.dedup();
        if unread.is_empty() {
            return Ok(());
        }
        Err(Error::unsupported(format!("its fields {unread:?} are not supported")))
    }
}
