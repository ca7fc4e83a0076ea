//! The binary format: tags, varints and whole messages.

use crate::memory::{self, Allowance};
use crate::schema::Reflect;
use crate::{Error, Result};

pub const VARINT: u8 = 0;
pub const FIXED_64: u8 = 1;
pub const DELIMITED: u8 = 2;
const GROUP_START: u8 = 3;
const GROUP_END: u8 = 4;
pub const FIXED_32: u8 = 5;

/// As in protobuf's own parsers. It keeps a hostile file from overflowing the stack.
pub const NESTING_LIMIT: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub struct Tag {
    pub number: u32,
    pub wire_type: u8,
}

impl Tag {
    pub fn packed_bits(self) -> u64 {
        u64::from(self.number) << 3 | u64::from(self.wire_type)
    }
}

/// The unread part of one message.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    rest: &'a [u8],
    /// Where `rest` ends in the whole input.
    end: usize,
    depth: usize,
    pub allowance: Allowance,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, end: bytes.len(), depth: 0, allowance: Allowance::new(bytes.len()) }
    }

    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    #[cold]
    pub fn error(&self, problem: impl Into<String>) -> Error {
        Error::Binary { offset: self.end - self.rest.len(), path: String::new(), problem: problem.into() }
    }

    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        let Some((taken, rest)) = self.rest.split_at_checked(length) else {
            let left = self.rest.len();
            return Err(
                self.error(format!("a field needs {length} bytes, but {left} are left; is the data cut short?"))
            );
        };
        self.rest = rest;
        Ok(taken)
    }

    pub fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N)?);
        Ok(bytes)
    }

    pub fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for (index, &byte) in self.rest.iter().take(10).enumerate() {
            value |= u64::from(byte & 0x7F) << (7 * index);
            if byte < 0x80 {
                self.rest = &self.rest[index + 1..];
                return Ok(value);
            }
        }
        Err(self.error(if self.rest.len() < 10 { "the data ends inside a number" } else { "a number exceeds 64 bits" }))
    }

    pub fn tag(&mut self) -> Result<Tag> {
        let start = *self;
        match u32::try_from(self.varint()?) {
            Ok(bits) if bits >> 3 != 0 && bits & 7 <= 5 => Ok(Tag { number: bits >> 3, wire_type: (bits & 7) as u8 }),
            _ => Err(start.error("found no valid field tag; this does not look like protobuf data")),
        }
    }

    /// Splits off a value that starts with its own length.
    pub fn delimited(&mut self) -> Result<Self> {
        let length = usize::try_from(self.varint()?).unwrap_or(usize::MAX);
        let rest = self.take(length)?;
        Ok(Self { rest, end: self.end - self.rest.len(), depth: self.depth + 1, ..*self })
    }

    fn skip(&mut self, tag: Tag) -> Result<()> {
        let mut open_groups = Vec::new();
        let mut next = tag;
        loop {
            match next.wire_type {
                VARINT => _ = self.varint()?,
                FIXED_64 => _ = self.take(8)?,
                DELIMITED => _ = self.delimited()?,
                FIXED_32 => _ = self.take(4)?,
                GROUP_START => memory::push(&mut open_groups, next.number)?,
                GROUP_END if open_groups.pop() == Some(next.number) => {}
                _ => return Err(self.error("a group ends that never began; this does not look like protobuf data")),
            }
            if open_groups.is_empty() {
                return Ok(());
            }
            next = self.tag()?;
        }
    }
}

pub fn merge(message: &mut dyn Reflect, reader: &mut Reader) -> Result<()> {
    if reader.depth > NESTING_LIMIT {
        return Err(reader.error(format!("messages are nested more than {NESTING_LIMIT} deep")));
    }
    while !reader.is_empty() {
        merge_field(message, reader)?;
    }
    Ok(())
}

pub fn merge_field(message: &mut dyn Reflect, reader: &mut Reader) -> Result<()> {
    let start = reader.rest;
    let tag = reader.tag()?;
    if let Some((schema, field)) = message.field_mut(tag.number)
        && field.accepts(tag.wire_type)
    {
        let index = field.count();
        return field.merge(tag, reader).map_err(|error| {
            if schema.repeated {
                error.inside(format_args!("{}[{index}]", schema.name()))
            } else {
                error.inside(schema.name())
            }
        });
    }
    // As in protobuf itself, a known number with the wrong wire type is an unknown field.
    reader.skip(tag)?;
    memory::extend(message.unknown_mut(), &start[..start.len() - reader.rest.len()])
}

pub fn message_length(message: &dyn Reflect) -> usize {
    let mut length = message.unknown().len();
    message.for_each_field(&mut |schema, field| length += field.encoded_length(schema));
    length
}

pub fn write_message(message: &dyn Reflect, out: &mut Vec<u8>) {
    message.for_each_field(&mut |schema, field| field.write(schema, out));
    out.extend_from_slice(message.unknown());
}

pub fn varint_length(value: u64) -> usize {
    ((value | 1).ilog2() / 7 + 1) as usize
}

pub fn delimited_length(payload: usize) -> usize {
    varint_length(payload as u64) + payload
}

pub fn write_varint(mut value: u64, out: &mut Vec<u8>) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}
