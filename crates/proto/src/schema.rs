//! How messages are declared, and the reflection that the codecs work through.

use crate::field::Field;

/// A field's type. The numbers are those of `FieldDescriptorProto.Type`.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Double = 1,
    Float = 2,
    Int64 = 3,
    Uint64 = 4,
    Int32 = 5,
    Bool = 8,
    String = 9,
    Message = 11,
    Bytes = 12,
    Uint32 = 13,
    Enum = 14,
}

pub struct EnumSchema {
    /// Dotted where the enum is nested in a message.
    pub name: &'static str,
    pub values: &'static [(&'static str, i32)],
}

pub struct MessageSchema {
    /// Dotted where the message is nested in another.
    pub name: &'static str,
    /// In order of number.
    pub fields: &'static [FieldSchema],
}

pub struct FieldSchema {
    identifier: &'static str,
    pub number: u32,
    pub kind: Kind,
    pub message: &'static str,
    pub repeated: bool,
    pub required: bool,
    pub packed: bool,
    pub enumeration: Option<&'static EnumSchema>,
    pub default: Option<&'static str>,
    /// A second name that the text format accepts.
    pub alias: Option<&'static str>,
}

impl FieldSchema {
    pub const fn new(identifier: &'static str, number: u32, kind: Kind, message: &'static str, repeated: bool) -> Self {
        let required = false;
        let packed = false;
        Self {
            identifier,
            number,
            kind,
            message,
            repeated,
            required,
            packed,
            enumeration: None,
            default: None,
            alias: None,
        }
    }

    pub fn name(&self) -> &'static str {
        self.identifier.trim_start_matches("r#")
    }

    pub const fn required(self) -> Self {
        Self { required: true, ..self }
    }

    pub const fn packed(self) -> Self {
        Self { packed: true, ..self }
    }

    pub const fn one_of(self, enumeration: &'static EnumSchema) -> Self {
        Self { kind: Kind::Enum, enumeration: Some(enumeration), ..self }
    }

    pub const fn default(self, text: &'static str) -> Self {
        Self { default: Some(text), ..self }
    }

    pub const fn alias(self, name: &'static str) -> Self {
        Self { alias: Some(name), ..self }
    }
}

/// Access to a message's fields by number, so that each codec is compiled once and not once per message.
pub trait Reflect {
    fn schema(&self) -> &'static MessageSchema;
    fn for_each_field(&self, visit: &mut dyn FnMut(&'static FieldSchema, &dyn Field));
    fn field_mut(&mut self, number: u32) -> Option<(&'static FieldSchema, &mut dyn Field)>;
    fn unknown(&self) -> &[u8];
    fn unknown_mut(&mut self) -> &mut Vec<u8>;
}

/// A message, or a box of one, as the value of a field.
pub trait Nested: Default {
    /// It stands apart from the schema so that recursive messages can mention each other in constants.
    const NAME: &'static str;
    /// The message without its box.
    type Plain;

    /// An empty message, if there is memory for it.
    fn allocate() -> crate::Result<Self> {
        Ok(Self::default())
    }
}

/// Declares messages as `Name { number field: Type [option(..), ..], .. }`. Options are methods of [`FieldSchema`].
macro_rules! messages {
    ($(
        $(#[$doc:meta])*
        $name:ident $(in $parent:ident)? {$(
            $(#[$field_doc:meta])*
            $number:literal $field:ident: $label:ident<$type:ty> $([$($option:ident($($value:expr)?)),+])?,
        )*}
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $label<$type>,)*
            /// Fields that are not declared here, as they stood in the binary format.
            pub unknown: Vec<u8>,
        }

        impl $crate::Message for $name {}

        impl $crate::schema::Nested for $name {
            const NAME: &'static str = concat!($(stringify!($parent), ".",)? stringify!($name));
            type Plain = Self;
        }

        impl $name {
            pub(crate) const SCHEMA: &'static $crate::schema::MessageSchema = &$crate::schema::MessageSchema {
                name: <Self as $crate::schema::Nested>::NAME,
                fields: &[$(
                    $crate::schema::FieldSchema::new(
                        stringify!($field),
                        $number,
                        <$type as $crate::value::Value>::KIND,
                        <$type as $crate::value::Value>::MESSAGE,
                        <$label<$type> as $crate::field::Label>::REPEATED,
                    )$($(.$option($($value)?))+)?
                ),*],
            };
        }

        impl $crate::schema::Reflect for $name {
            fn schema(&self) -> &'static $crate::schema::MessageSchema {
                Self::SCHEMA
            }

            fn for_each_field(
                &self,
                visit: &mut dyn FnMut(&'static $crate::schema::FieldSchema, &dyn $crate::field::Field),
            ) {
                let fields: &[&dyn $crate::field::Field] = &[$(&self.$field),*];
                Self::SCHEMA.fields.iter().zip(fields).for_each(|(schema, &field)| visit(schema, field));
            }

            fn field_mut(
                &mut self,
                number: u32,
            ) -> Option<(&'static $crate::schema::FieldSchema, &mut dyn $crate::field::Field)> {
                let field: &mut dyn $crate::field::Field = match number {
                    $($number => &mut self.$field,)*
                    _ => return None,
                };
                Some((Self::SCHEMA.fields.iter().find(|schema| schema.number == number)?, field))
            }

            fn unknown(&self) -> &[u8] {
                &self.unknown
            }

            fn unknown_mut(&mut self) -> &mut Vec<u8> {
                &mut self.unknown
            }
        }
    )*};
}

/// Declares each enum as a module of `i32` constants, so that values from newer files pass through.
macro_rules! enums {
    ($($(#[$doc:meta])* $module:ident = $name:literal { $($constant:ident = $number:literal),* $(,)? })*) => {$(
        $(#[$doc])*
        pub mod $module {
            $(pub const $constant: i32 = $number;)*

            pub(crate) const SCHEMA: &$crate::schema::EnumSchema =
                &$crate::schema::EnumSchema { name: $name, values: &[$((stringify!($constant), $number)),*] };

            /// The name of a value, if it has one.
            pub fn name(value: i32) -> Option<&'static str> {
                SCHEMA.values.iter().find(|entry| entry.1 == value).map(|entry| entry.0)
            }

            /// The value that has this name.
            pub fn from_name(name: &str) -> Option<i32> {
                SCHEMA.values.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
            }
        }
    )*};
}
