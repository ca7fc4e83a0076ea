//! Any bytes as a `String`, and back.

use std::borrow::Cow;

/// Byte `b` (0x80 or above) is stood in for by the private-use character `ESCAPE_BASE + b`.
const ESCAPE_BASE: u32 = 0x10_FF00;
/// The first byte of every stand-in's UTF-8 form.
const ESCAPE_LEAD: u8 = 0xF4;

fn escaped_byte(character: char) -> Option<u8> {
    (u32::from(character) >= ESCAPE_BASE + 0x80).then_some(character as u8)
}

/// The bytes as text, if none of them needs a stand-in.
fn plain(bytes: &[u8]) -> Option<&str> {
    if bytes.contains(&ESCAPE_LEAD) { None } else { str::from_utf8(bytes).ok() }
}

/// Converts bytes to a string without loss: bytes that are not UTF-8 become the last 128 private-use characters.
pub fn string_from_bytes(bytes: &[u8]) -> String {
    plain(bytes).map_or_else(|| characters_from_bytes(bytes).collect(), str::to_owned)
}

/// The characters of [`string_from_bytes`].
fn characters_from_bytes(bytes: &[u8]) -> impl Iterator<Item = char> {
    let escape = |byte: u8| char::from_u32(ESCAPE_BASE + u32::from(byte));
    // A stand-in that was really there is itself escaped, or it would come back as one byte.
    let spell = move |character: char| {
        let mut utf8 = [0; 4];
        character.encode_utf8(&mut utf8);
        escaped_byte(character).map_or([Some(character), None, None, None], |_| utf8.map(escape))
    };
    bytes.utf8_chunks().flat_map(move |chunk| {
        chunk.valid().chars().flat_map(spell).chain(chunk.invalid().iter().copied().map(escape)).flatten()
    })
}

/// [`string_from_bytes`], if there is memory for it.
pub(crate) fn try_string_from_bytes(bytes: &[u8]) -> crate::Result<String> {
    let mut text = String::new();
    if let Some(plain) = plain(bytes) {
        text.try_reserve_exact(plain.len())?;
        text.push_str(plain);
    } else {
        text.try_reserve_exact(characters_from_bytes(bytes).map(char::len_utf8).sum())?;
        text.extend(characters_from_bytes(bytes));
    }
    Ok(text)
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
