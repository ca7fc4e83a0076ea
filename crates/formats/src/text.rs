//! Text as editors save it.

use std::collections::TryReserveError;

use demitasse_proto::characters_from_bytes;

/// Decodes UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and ends every line with `\n`.
///
/// Bytes that are not UTF-8 are kept, as [`characters_from_bytes`] keeps them.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, TryReserveError> {
    match bytes {
        [0xFF, 0xFE, 0, 0, ..] => tidy(utf32(bytes, u32::from_le_bytes)),
        [0, 0, 0xFE, 0xFF, ..] => tidy(utf32(bytes, u32::from_be_bytes)),
        [0xFF, 0xFE, ..] | [1..=255, 0, _, 0, ..] => tidy(utf16(bytes, u16::from_le_bytes)),
        [0xFE, 0xFF, ..] | [0, 1..=255, 0, ..] => tidy(utf16(bytes, u16::from_be_bytes)),
        _ => tidy(characters_from_bytes(bytes)),
    }
}

fn tidy(characters: impl Iterator<Item = char>) -> Result<String, TryReserveError> {
    let (mut text, mut previous) = (String::new(), None);
    characters.skip_while(|&character| character == '\u{FEFF}').try_for_each(|character| {
        text.try_reserve(character.len_utf8()).map(|()| match (previous.replace(character), character) {
            (Some('\r'), '\n') => {}
            (_, '\r') => text.push('\n'),
            _ => text.push(character),
        })
    })?;
    text.truncate(text.trim_end_matches('\x1A').len());
    Ok(text)
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> impl Iterator<Item = char> {
    let units = bytes.as_chunks().0.iter().copied().map(unit);
    char::decode_utf16(units).map(|character| character.unwrap_or(char::REPLACEMENT_CHARACTER))
}

fn utf32(bytes: &[u8], unit: fn([u8; 4]) -> u32) -> impl Iterator<Item = char> {
    bytes.as_chunks().0.iter().map(move |&quad| char::from_u32(unit(quad)).unwrap_or(char::REPLACEMENT_CHARACTER))
}

/// Whether it holds no control character but white space.
pub(crate) fn is_printable(text: &str) -> bool {
    text.chars().all(|character| !character.is_ascii_control() || character.is_whitespace())
}
