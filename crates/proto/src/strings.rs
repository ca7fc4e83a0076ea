//! Any bytes as a `String`, and back.

use std::borrow::Cow;

/// Byte `b` (0x80 or above) is stood in for by the private-use character `ESCAPE_BASE + b`.
const ESCAPE_BASE: u32 = 0x10_FF00;
/// The first byte of every stand-in's UTF-8 form.
const ESCAPE_LEAD: u8 = 0xF4;

fn escaped_byte(character: char) -> Option<u8> {
    (u32::from(character) >= ESCAPE_BASE + 0x80).then_some(character as u8)
}

/// Converts bytes to a string without loss: bytes that are not UTF-8 become the last 128 private-use characters.
pub fn string_from_bytes(bytes: &[u8]) -> String {
    if let Ok(text) = str::from_utf8(bytes)
        && !bytes.contains(&ESCAPE_LEAD)
    {
        return text.to_owned();
    }
    let escape = |&byte: &u8| char::from_u32(ESCAPE_BASE + u32::from(byte));
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match escaped_byte(character) {
                // A stand-in that was really there is itself escaped, or it would come back as one byte.
                Some(_) => text.extend(character.encode_utf8(&mut [0; 4]).as_bytes().iter().filter_map(escape)),
                None => text.push(character),
            }
        }
        text.extend(chunk.invalid().iter().filter_map(escape));
    }
    text
}

/// Undoes [`string_from_bytes`].
pub fn string_to_bytes(text: &str) -> Cow<'_, [u8]> {
    if !text.as_bytes().contains(&ESCAPE_LEAD) {
        return Cow::Borrowed(text.as_bytes());
    }
    let mut bytes = Vec::with_capacity(text.len());
    for character in text.chars() {
        match escaped_byte(character) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    Cow::Owned(bytes)
}
