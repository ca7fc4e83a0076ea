//! The operands that follow a pickle's instructions.

use super::{DAMAGED, collect, extend};
use crate::error::Outcome;

/// The bytes that have not been read yet.
pub(super) struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn take(&mut self, length: u64) -> Outcome<&'a [u8]> {
        Ok(self.0.split_off(..usize::try_from(length)?).ok_or(DAMAGED)?)
    }

    /// An unsigned little-endian number of `width` bytes.
    pub fn number(&mut self, width: u64) -> Outcome<u64> {
        Ok(self.take(width)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Bytes that follow their count, which is `width` bytes long.
    pub fn counted(&mut self, width: u64) -> Outcome<&'a [u8]> {
        let length = self.number(width)?;
        self.take(length)
    }

    /// A line, without its end. Python 2 on Windows ended lines with CRLF.
    pub fn line(&mut self) -> Outcome<&'a [u8]> {
        let length = self.0.iter().position(|&byte| byte == b'\n').ok_or(DAMAGED)?;
        let line = &self.take(length as u64 + 1)?[..length];
        Ok(line.strip_suffix(b"\r").unwrap_or(line))
    }

    /// A line that holds a name or a decimal number.
    pub fn word(&mut self) -> Outcome<&'a str> {
        Ok(str::from_utf8(self.line()?)?)
    }

    /// A line that holds Python 2's `repr` of a byte string. Returns the bytes.
    pub fn quoted_bytes(&mut self) -> Outcome<Vec<u8>> {
        let [_, inside @ .., _] = self.line()? else { return Err(DAMAGED.into()) };
        let mut rest = inside;
        let mut bytes = Vec::new();
        while let Some(&first) = rest.first() {
            let (byte, length) = match rest {
                [b'\\', b'x', digits @ ..] => (hexadecimal(digits, 2)? as u8, 4),
                [b'\\', b'n', ..] => (b'\n', 2),
                [b'\\', b'r', ..] => (b'\r', 2),
                [b'\\', b't', ..] => (b'\t', 2),
                [b'\\', other, ..] => (*other, 2),
                _ => (first, 1),
            };
            extend(&mut bytes, [byte])?;
            rest = &rest[length..];
        }
        Ok(bytes)
    }

    /// A line in Python's `raw-unicode-escape`, which is Latin-1 with `\u` and `\U`. Returns the text as UTF-8.
    pub fn escaped_text(&mut self) -> Outcome<Vec<u8>> {
        let mut rest = self.line()?;
        let mut text = Vec::new();
        while let Some(&first) = rest.first() {
            let (code, length) = match rest {
                [b'\\', b'u', digits @ ..] => (hexadecimal(digits, 4)?, 6),
                [b'\\', b'U', digits @ ..] => (hexadecimal(digits, 8)?, 10),
                _ => (first.into(), 1),
            };
            let letter = char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER);
            extend(&mut text, letter.encode_utf8(&mut [0; 4]).bytes())?;
            rest = &rest[length..];
        }
        Ok(text)
    }
}

fn hexadecimal(digits: &[u8], count: usize) -> Outcome<u32> {
    let digits = digits.get(..count).ok_or(DAMAGED)?;
    Ok(u32::from_str_radix(str::from_utf8(digits)?, 16)?)
}

/// Encodes UTF-8 text as Latin-1, with a byte for each letter.
pub(super) fn latin1(text: &[u8]) -> Outcome<Vec<u8>> {
    collect(str::from_utf8(text)?.chars().map(|letter| letter as u8))
}
