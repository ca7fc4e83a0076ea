//! Optional and repeated fields.

use crate::lexer::Lexer;
use crate::schema::FieldSchema;
use crate::text::Printer;
use crate::value::Value;
use crate::wire::{self, Reader, Tag};
use crate::{Result, memory};

pub trait Field {
    /// How many values the field holds.
    fn count(&self) -> usize;
    fn accepts(&self, wire_type: u8) -> bool;
    fn merge(&mut self, tag: Tag, reader: &mut Reader) -> Result<()>;
    fn encoded_length(&self, schema: &FieldSchema) -> usize;
    fn write(&self, schema: &FieldSchema, out: &mut Vec<u8>);
    /// Reads one value in the text format.
    fn parse(&mut self, schema: &FieldSchema, lexer: &mut Lexer) -> Result<()>;
    fn print(&self, schema: &FieldSchema, printer: &mut Printer);
}

pub trait Label {
    const REPEATED: bool;
}

impl<T> Label for Option<T> {
    const REPEATED: bool = false;
}

impl<T> Label for Vec<T> {
    const REPEATED: bool = true;
}

fn payload_length<T: Value>(values: &[T]) -> usize {
    values.iter().map(T::encoded_length).sum()
}

fn encoded_length<T: Value>(values: &[T], schema: &FieldSchema) -> usize {
    let tag_length = wire::varint_length(u64::from(schema.number) << 3);
    if schema.packed && !values.is_empty() {
        tag_length + wire::delimited_length(payload_length(values))
    } else {
        tag_length * values.len() + payload_length(values)
    }
}

fn write<T: Value>(values: &[T], schema: &FieldSchema, out: &mut Vec<u8>) {
    let tag = |wire_type| Tag { number: schema.number, wire_type }.packed_bits();
    if schema.packed && !values.is_empty() {
        wire::write_varint(tag(wire::DELIMITED), out);
        wire::write_varint(payload_length(values) as u64, out);
        values.iter().for_each(|value| value.write(out));
        return;
    }
    for value in values {
        wire::write_varint(tag(T::WIRE_TYPE), out);
        value.write(out);
    }
}

fn read<T: Value>(reader: &mut Reader) -> Result<T> {
    let mut value = T::empty()?;
    value.merge(reader)?;
    Ok(value)
}

impl<T: Value> Field for Option<T> {
    fn count(&self) -> usize {
        self.as_slice().len()
    }

    fn accepts(&self, wire_type: u8) -> bool {
        wire_type == T::WIRE_TYPE
    }

    fn merge(&mut self, _: Tag, reader: &mut Reader) -> Result<()> {
        match self {
            Some(value) => value.merge(reader),
            None => self.insert(T::empty()?).merge(reader),
        }
    }

    fn encoded_length(&self, schema: &FieldSchema) -> usize {
        encoded_length(self.as_slice(), schema)
    }

    fn write(&self, schema: &FieldSchema, out: &mut Vec<u8>) {
        write(self.as_slice(), schema, out);
    }

    fn parse(&mut self, schema: &FieldSchema, lexer: &mut Lexer) -> Result<()> {
        *self = Some(T::parse(schema, lexer)?);
        Ok(())
    }

    fn print(&self, schema: &FieldSchema, printer: &mut Printer) {
        self.iter().for_each(|value| value.print(schema, printer));
    }
}

impl<T: Value> Field for Vec<T> {
    fn count(&self) -> usize {
        self.len()
    }

    fn accepts(&self, wire_type: u8) -> bool {
        wire_type == T::WIRE_TYPE || wire_type == wire::DELIMITED
    }

    fn merge(&mut self, tag: Tag, reader: &mut Reader) -> Result<()> {
        if tag.wire_type == T::WIRE_TYPE {
            memory::push(self, read(reader)?)?;
            return T::read_run(self, tag, reader);
        }
        let mut packed = reader.delimited()?;
        self.try_reserve(match T::WIRE_TYPE {
            wire::VARINT => packed.rest().iter().filter(|&&byte| byte < 0x80).count(),
            _ => packed.rest().len() / size_of::<T>(),
        })?;
        while !packed.is_empty() {
            memory::push(self, read(&mut packed)?)?;
        }
        Ok(())
    }

    fn encoded_length(&self, schema: &FieldSchema) -> usize {
        encoded_length(self, schema)
    }

    fn write(&self, schema: &FieldSchema, out: &mut Vec<u8>) {
        write(self, schema, out);
    }

    fn parse(&mut self, schema: &FieldSchema, lexer: &mut Lexer) -> Result<()> {
        memory::push(self, T::parse(schema, lexer)?)
    }

    fn print(&self, schema: &FieldSchema, printer: &mut Printer) {
        self.iter().for_each(|value| value.print(schema, printer));
    }
}
