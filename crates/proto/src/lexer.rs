//! The tokens of the text format.

use crate::memory::Allowance;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct Lexer<'a> {
    text: &'a str,
    /// Always at the start of a token or at the end of the text.
    position: usize,
    pub depth: usize,
    pub allowance: Allowance,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut lexer = Self {
            text: text.trim_start_matches('\u{FEFF}'),
            position: 0,
            depth: 0,
            allowance: Allowance::new(text.len()),
        };
        lexer.advance(0);
        lexer
    }

    fn rest(&self) -> &'a str {
        &self.text[self.position..]
    }

    /// Moves past `length` bytes, and past the blanks and comments that follow.
    fn advance(&mut self, length: usize) {
        let mut rest = self.rest()[length..].trim_start();
        while rest.starts_with('#') {
            rest = rest.split_once(['\n', '\r']).map_or("", |(_, after)| after).trim_start();
        }
        self.position = self.text.len() - rest.len();
    }

    pub fn at_end(&self) -> bool {
        self.rest().is_empty()
    }

    pub fn error(&self, problem: impl Into<String>) -> Error {
        let before = &self.text[..self.position];
        let this_line = before.rsplit('\n').next().unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        let column = this_line.chars().count() + 1;
        Error::Text { line, column, problem: problem.into() }
    }

    pub fn expected(&self, wanted: &str) -> Error {
        let found = match (self.clone().word(), self.rest().chars().next()) {
            (_, None) => "the end of the text".to_owned(),
            ("", Some(symbol)) => format!("{symbol:?}"),
            (word, _) => format!("\"{word:.40}\""),
        };
        self.error(format!("expected {wanted}, but found {found}"))
    }

    /// Takes `symbol` if it comes next.
    pub fn eat(&mut self, symbol: char) -> bool {
        let found = self.rest().starts_with(symbol);
        if found {
            self.advance(symbol.len_utf8());
        }
        found
    }

    /// Takes a name or a number, which is empty if something else comes next.
    pub fn word(&mut self) -> &'a str {
        let rest = self.rest();
        let length = rest.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || b"_+-.".contains(byte)).count();
        self.advance(length);
        &rest[..length]
    }

    /// Takes quoted strings that stand side by side, as one.
    pub fn string(&mut self) -> Result<Vec<u8>> {
        if !self.rest().starts_with(['"', '\'']) {
            return Err(self.expected("a quoted string"));
        }
        let mut bytes = Vec::new();
        while let [quote @ (b'"' | b'\''), rest @ ..] = self.rest().as_bytes() {
            let mut rest = rest;
            loop {
                // No step adds more than one character.
                bytes.try_reserve(char::MAX.len_utf8())?;
                rest = match rest {
                    [] | [b'\n', ..] => return Err(self.error("this string is not closed on its line")),
                    [byte, after @ ..] if byte == quote => break self.advance(self.rest().len() - after.len()),
                    [b'\\', escape @ ..] => unescape(escape, &mut bytes).ok_or_else(|| {
                        let position = self.text.len() - rest.len();
                        Self { position, ..*self }.error("this is not a valid escape; write a backslash as \\\\")
                    })?,
                    [byte, after @ ..] => {
                        bytes.push(*byte);
                        after
                    }
                };
            }
        }
        Ok(bytes)
    }
}

/// Reads a number that has between `least` and `most` digits.
fn digits(text: &[u8], radix: u32, least: usize, most: usize) -> Option<(u32, &[u8])> {
    let values = text.iter().take(most).map_while(|&byte| char::from(byte).to_digit(radix));
    let (count, value) = values.fold((0, 0), |(count, value), digit| (count + 1, value * radix + digit));
    (count >= least).then(|| (value, &text[count..]))
}

/// Appends what the escape after a backslash stands for, and returns the text that follows it.
fn unescape<'a>(text: &'a [u8], bytes: &mut Vec<u8>) -> Option<&'a [u8]> {
    let (&letter, after) = text.split_first()?;
    let (value, rest) = match letter {
        b'0'..=b'7' => digits(text, 8, 1, 3)?,
        b'x' | b'X' => digits(after, 16, 1, 2)?,
        b'u' | b'U' => {
            let width = if letter == b'u' { 4 } else { 8 };
            let (mut code, mut rest) = digits(after, 16, width, width)?;
            if let (0xD800..0xDC00, Some(next)) = (code, rest.strip_prefix(b"\\u")) {
                let (low @ 0xDC00..0xE000, after_low) = digits(next, 16, 4, 4)? else { return None };
                code = 0x1_0000 + ((code - 0xD800) << 10) + (low - 0xDC00);
                rest = after_low;
            }
            bytes.extend_from_slice(char::from_u32(code)?.encode_utf8(&mut [0; 4]).as_bytes());
            return Some(rest);
        }
        b'\\' | b'\'' | b'"' | b'?' => (letter.into(), after),
        // These letters name the control characters from 7 to 13, in order.
        _ => (7 + b"abtnvfr".iter().position(|&known| known == letter)? as u32, after),
    };
    bytes.push(u8::try_from(value).ok()?);
    Some(rest)
}
