//! One value of a field, in both formats.

use crate::lexer::Lexer;
use crate::schema::{FieldSchema, Kind, Nested, Reflect};
use crate::strings::try_string_from_bytes;
use crate::text::{self, Printer};
use crate::wire::{self, Reader, Tag};
use crate::{Result, memory, string_to_bytes};

pub trait Value: Default {
    const KIND: Kind;
    const WIRE_TYPE: u8;
    /// The type's name, if it is a message.
    const MESSAGE: &'static str = "";

    /// The default value, if there is memory for it.
    fn empty() -> Result<Self> {
        Ok(Self::default())
    }

    /// Reads what follows the tag. A scalar is replaced, and a message is added to.
    fn merge(&mut self, reader: &mut Reader) -> Result<()>;
    fn encoded_length(&self) -> usize;
    fn write(&self, out: &mut Vec<u8>);
    fn parse(schema: &FieldSchema, lexer: &mut Lexer) -> Result<Self>;
    fn print(&self, schema: &FieldSchema, printer: &mut Printer);

    /// Reads as many more values as directly follow under the same tag, where that can be done in bulk.
    fn read_run(_values: &mut Vec<Self>, _tag: Tag, _reader: &mut Reader) -> Result<()> {
        Ok(())
    }
}

macro_rules! integers {
    ($($type:ty => $kind:ident),*) => {$(
        impl Value for $type {
            const KIND: Kind = Kind::$kind;
            const WIRE_TYPE: u8 = wire::VARINT;

            fn merge(&mut self, reader: &mut Reader) -> Result<()> {
                *self = reader.varint()? as Self;
                Ok(())
            }

            fn encoded_length(&self) -> usize {
                wire::varint_length(*self as u64)
            }

            fn write(&self, out: &mut Vec<u8>) {
                wire::write_varint(*self as u64, out);
            }

            fn parse(schema: &FieldSchema, lexer: &mut Lexer) -> Result<Self> {
                Ok(text::parse_integer(schema, Self::MIN.into()..=Self::MAX.into(), lexer)? as Self)
            }

            fn print(&self, schema: &FieldSchema, printer: &mut Printer) {
                printer.integer(schema, (*self).into());
            }
        }
    )*};
}

integers!(i32 => Int32, i64 => Int64, u32 => Uint32, u64 => Uint64);

macro_rules! floats {
    ($($type:ty => $kind:ident, $wire_type:ident),*) => {$(
        impl Value for $type {
            const KIND: Kind = Kind::$kind;
            const WIRE_TYPE: u8 = wire::$wire_type;

            fn merge(&mut self, reader: &mut Reader) -> Result<()> {
                *self = Self::from_le_bytes(reader.fixed()?);
                Ok(())
            }

            fn encoded_length(&self) -> usize {
                size_of::<Self>()
            }

            fn write(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_le_bytes());
            }

            fn parse(schema: &FieldSchema, lexer: &mut Lexer) -> Result<Self> {
                text::parse_float(schema, lexer)
            }

            fn print(&self, schema: &FieldSchema, printer: &mut Printer) {
                if self.is_nan() {
                    printer.line(schema, format_args!("nan"))
                } else {
                    printer.line(schema, format_args!("{self:?}"))
                }
            }

            // Weights are stored this way: hundreds of megabytes of a one-byte tag and a float.
            fn read_run(values: &mut Vec<Self>, tag: Tag, reader: &mut Reader) -> Result<()> {
                const RECORD: usize = 1 + size_of::<$type>();
                let Ok(tag @ ..0x80) = u8::try_from(tag.packed_bits()) else { return Ok(()) };
                let (records, _) = reader.rest().as_chunks::<RECORD>();
                let count = records.iter().position(|record| record[0] != tag).unwrap_or(records.len());
                // Only the first run is sized exactly, or many short runs would take quadratic time.
                if values.len() == 1 { values.try_reserve_exact(count)? } else { values.try_reserve(count)? }
                values.extend(records[..count].iter().map(|&[_, bytes @ ..]| Self::from_le_bytes(bytes)));
                reader.take(count * RECORD).map(drop)
            }
        }
    )*};
}

floats!(f32 => Float, FIXED_32, f64 => Double, FIXED_64);

impl Value for bool {
    const KIND: Kind = Kind::Bool;
    const WIRE_TYPE: u8 = wire::VARINT;

    fn merge(&mut self, reader: &mut Reader) -> Result<()> {
        *self = reader.varint()? != 0;
        Ok(())
    }

    fn encoded_length(&self) -> usize {
        1
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }

    fn parse(schema: &FieldSchema, lexer: &mut Lexer) -> Result<Self> {
        text::parse_bool(schema, lexer)
    }

    fn print(&self, schema: &FieldSchema, printer: &mut Printer) {
        printer.line(schema, format_args!("{self}"));
    }
}

fn write_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    wire::write_varint(bytes.len() as u64, out);
    out.extend_from_slice(bytes);
}

impl Value for Vec<u8> {
    const KIND: Kind = Kind::Bytes;
    const WIRE_TYPE: u8 = wire::DELIMITED;

    fn merge(&mut self, reader: &mut Reader) -> Result<()> {
        self.clear();
        memory::extend(self, reader.delimited()?.rest())
    }

    fn encoded_length(&self) -> usize {
        wire::delimited_length(self.len())
    }

    fn write(&self, out: &mut Vec<u8>) {
        write_bytes(self, out);
    }

    fn parse(_: &FieldSchema, lexer: &mut Lexer) -> Result<Self> {
        lexer.string()
    }

    fn print(&self, schema: &FieldSchema, printer: &mut Printer) {
        printer.bytes(schema, self);
    }
}

impl Value for String {
    const KIND: Kind = Kind::String;
    const WIRE_TYPE: u8 = wire::DELIMITED;

    fn merge(&mut self, reader: &mut Reader) -> Result<()> {
        *self = try_string_from_bytes(reader.delimited()?.rest())?;
        Ok(())
    }

    fn encoded_length(&self) -> usize {
        wire::delimited_length(string_to_bytes(self).len())
    }

    fn write(&self, out: &mut Vec<u8>) {
        write_bytes(&string_to_bytes(self), out);
    }

    fn parse(_: &FieldSchema, lexer: &mut Lexer) -> Result<Self> {
        try_string_from_bytes(&lexer.string()?)
    }

    fn print(&self, schema: &FieldSchema, printer: &mut Printer) {
        printer.bytes(schema, &string_to_bytes(self));
    }
}

impl<M: Reflect + Nested> Value for M {
    const KIND: Kind = Kind::Message;
    const WIRE_TYPE: u8 = wire::DELIMITED;
    const MESSAGE: &'static str = M::NAME;

    fn empty() -> Result<Self> {
        M::allocate()
    }

    fn merge(&mut self, reader: &mut Reader) -> Result<()> {
        let mut body = reader.delimited()?;
        body.allowance.spend_on::<M::Plain>()?;
        wire::merge(self, &mut body)?;
        reader.allowance = body.allowance;
        Ok(())
    }

    fn encoded_length(&self) -> usize {
        wire::delimited_length(wire::message_length(self))
    }

    fn write(&self, out: &mut Vec<u8>) {
        wire::write_varint(wire::message_length(self) as u64, out);
        wire::write_message(self, out);
    }

    fn parse(_: &FieldSchema, lexer: &mut Lexer) -> Result<Self> {
        lexer.allowance.spend_on::<M::Plain>()?;
        let mut message = Self::empty()?;
        text::parse_nested(&mut message, lexer)?;
        Ok(message)
    }

    fn print(&self, schema: &FieldSchema, printer: &mut Printer) {
        printer.nested(schema, self);
    }
}

impl<M: Nested> Nested for Box<M> {
    const NAME: &'static str = M::NAME;
    type Plain = M;

    fn allocate() -> Result<Self> {
        memory::boxed(M::allocate()?)
    }
}

impl<M: Reflect> Reflect for Box<M> {
    fn schema(&self) -> &'static crate::schema::MessageSchema {
        M::schema(self)
    }

    fn for_each_field(&self, visit: &mut dyn FnMut(&'static FieldSchema, &dyn crate::field::Field)) {
        M::for_each_field(self, visit);
    }

    fn field_mut(&mut self, number: u32) -> Option<(&'static FieldSchema, &mut dyn crate::field::Field)> {
        M::field_mut(self, number)
    }

    fn unknown(&self) -> &[u8] {
        M::unknown(self)
    }

    fn unknown_mut(&mut self) -> &mut Vec<u8> {
        M::unknown_mut(self)
    }
}
