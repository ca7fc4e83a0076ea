//! The text format.

use std::fmt::{self, Write};
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::lexer::Lexer;
use crate::schema::{FieldSchema, Kind, Reflect};
use crate::wire::NESTING_LIMIT;
use crate::{Result, device_type};

pub fn parse(message: &mut dyn Reflect, text: &str) -> Result<()> {
    let mut lexer = Lexer::new(text);
    while !lexer.at_end() {
        parse_field(message, &mut lexer)?;
    }
    Ok(())
}

pub fn parse_nested(message: &mut dyn Reflect, lexer: &mut Lexer) -> Result<()> {
    let start = *lexer;
    let Some((_, closer)) = [('{', '}'), ('<', '>')].into_iter().find(|&(opener, _)| lexer.eat(opener)) else {
        return Err(lexer.expected("'{'"));
    };
    if lexer.depth == NESTING_LIMIT {
        return Err(start.error(format!("messages are nested more than {NESTING_LIMIT} deep")));
    }
    lexer.depth += 1;
    while !lexer.eat(closer) {
        if lexer.at_end() {
            return Err(start.error(format!("this {} is never closed with '{closer}'", message.schema().name)));
        }
        parse_field(message, lexer)?;
    }
    lexer.depth -= 1;
    Ok(())
}

fn parse_field(message: &mut dyn Reflect, lexer: &mut Lexer) -> Result<()> {
    let start = *lexer;
    let owner = message.schema();
    let name = lexer.word();
    if name.is_empty() {
        return Err(lexer.expected(&format!("a field of {}", owner.name)));
    }
    let known = owner.fields.iter().find(|field| field.name() == name || field.alias == Some(name));
    let Some((schema, field)) = known.and_then(|field| message.field_mut(field.number)) else {
        let hint = suggestion(name, owner.fields.iter().map(FieldSchema::name));
        return Err(start.error(format!("{} has no field \"{name:.40}\"{hint}", owner.name)));
    };
    if !schema.repeated && field.count() > 0 {
        return Err(start.error(format!("\"{name}\" is given twice, but {} has only one", owner.name)));
    }
    if !lexer.eat(':') && schema.kind != Kind::Message {
        return Err(lexer.expected(&format!("':' after \"{name}\"")));
    }
    if !(schema.repeated && lexer.eat('[')) {
        field.parse(schema, lexer)?;
    } else if !lexer.eat(']') {
        field.parse(schema, lexer)?;
        while !lexer.eat(']') {
            if !lexer.eat(',') {
                return Err(lexer.expected("',' or ']'"));
            }
            field.parse(schema, lexer)?;
        }
    }
    _ = lexer.eat(',') || lexer.eat(';');
    Ok(())
}

fn suggestion<'a>(wrong: &str, names: impl Iterator<Item = &'a str>) -> String {
    let wrong = format!("{wrong:.40}").to_lowercase();
    let scored = names.map(|name| (strsim::jaro_winkler(&wrong, &name.to_lowercase()), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((score, name)) if score > 0.75 => format!("; did you mean \"{name}\"?"),
        _ => String::new(),
    }
}

/// Takes a word that may have a minus sign standing apart from it.
fn signed_word<'a>(lexer: &mut Lexer<'a>) -> (bool, &'a str) {
    (lexer.eat('-'), lexer.word())
}

pub fn parse_integer(schema: &FieldSchema, range: RangeInclusive<i128>, lexer: &mut Lexer) -> Result<i128> {
    let start = *lexer;
    let (negative, word) = signed_word(lexer);
    if let Some(enumeration) = schema.enumeration
        && !negative
        && word.starts_with(char::is_alphabetic)
    {
        return enumeration.values.iter().find(|value| value.0 == word).map(|value| value.1.into()).ok_or_else(|| {
            let hint = suggestion(word, enumeration.values.iter().map(|value| value.0));
            start.error(format!("{} has no value \"{word:.40}\"{hint}", enumeration.name))
        });
    }
    // In the first editions of Caffe2, the type of a device was an enumeration.
    if (schema.name(), negative) == ("device_type", false)
        && let Some(value) =
            device_type::SCHEMA.values.iter().find(|value| value.0.strip_prefix("PROTO_") == Some(word))
    {
        return Ok(value.1.into());
    }
    let magnitude = match word.as_bytes() {
        [b'0', b'x' | b'X', ..] => u64::from_str_radix(&word[2..], 16),
        [b'0', _, ..] => u64::from_str_radix(word, 8),
        _ => word.parse(),
    };
    let value = magnitude.ok().map(|magnitude| if negative { -i128::from(magnitude) } else { magnitude.into() });
    value.filter(|value| range.contains(value)).ok_or_else(|| {
        start.expected(&format!("an integer from {} to {} for \"{}\"", range.start(), range.end(), schema.name()))
    })
}

pub fn parse_float<T: FromStr + std::ops::Neg<Output = T>>(schema: &FieldSchema, lexer: &mut Lexer) -> Result<T> {
    let start = *lexer;
    let (negative, word) = signed_word(lexer);
    // "inf" ends like "1.0f", so the suffix is dropped only on a second try.
    let value: Option<T> = word.parse().ok().or_else(|| word.strip_suffix(['f', 'F'])?.parse().ok());
    let value = value.ok_or_else(|| start.expected(&format!("a number for \"{}\"", schema.name())))?;
    Ok(if negative { -value } else { value })
}

pub fn parse_bool(schema: &FieldSchema, lexer: &mut Lexer) -> Result<bool> {
    let start = *lexer;
    match lexer.word() {
        "true" | "True" | "t" | "1" => Ok(true),
        "false" | "False" | "f" | "0" => Ok(false),
        _ => Err(start.expected(&format!("true or false for \"{}\"", schema.name()))),
    }
}

pub fn print(message: &dyn Reflect) -> String {
    let mut printer = Printer { text: String::new(), indent: 0 };
    message.for_each_field(&mut |schema, field| field.print(schema, &mut printer));
    printer.text
}

pub struct Printer {
    text: String,
    indent: usize,
}

impl Printer {
    fn indented(&mut self, content: fmt::Arguments) {
        // Writing to a `String` cannot fail.
        _ = writeln!(self.text, "{:1$}{content}", "", self.indent);
    }

    pub fn line(&mut self, schema: &FieldSchema, value: fmt::Arguments) {
        self.indented(format_args!("{}: {value}", schema.name()));
    }

    pub fn integer(&mut self, schema: &FieldSchema, value: i128) {
        let names = schema.enumeration.map_or(&[][..], |enumeration| enumeration.values);
        match names.iter().find(|entry| i128::from(entry.1) == value) {
            Some((name, _)) => self.line(schema, format_args!("{name}")),
            None => self.line(schema, format_args!("{value}")),
        }
    }

    pub fn bytes(&mut self, schema: &FieldSchema, bytes: &[u8]) {
        let mut escaped = String::with_capacity(bytes.len());
        for &byte in bytes {
            match byte {
                b'\t' | b'\n' | b'\r' | b' '..=b'~' => escaped.extend(byte.escape_ascii().map(char::from)),
                _ => _ = write!(escaped, "\\{byte:03o}"),
            }
        }
        self.line(schema, format_args!("\"{escaped}\""));
    }

    pub fn nested(&mut self, schema: &FieldSchema, message: &dyn Reflect) {
        self.indented(format_args!("{} {{", schema.name()));
        self.indent += 2;
        message.for_each_field(&mut |schema, field| field.print(schema, self));
        self.indent -= 2;
        self.indented(format_args!("}}"));
    }
}
