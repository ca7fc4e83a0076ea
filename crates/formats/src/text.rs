//! Text as editors save it.

use demitasse_proto::string_from_bytes;

/// Decodes UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and ends every line with `\n`.
///
/// Bytes that are not UTF-8 are kept, as [`string_from_bytes`] keeps them.
pub(crate) fn decode(bytes: &[u8]) -> String {
    let text = match bytes {
        [0xFF, 0xFE, 0, 0, ..] => utf32(bytes, u32::from_le_bytes),
        [0, 0, 0xFE, 0xFF, ..] => utf32(bytes, u32::from_be_bytes),
        [0xFF, 0xFE, ..] | [1..=255, 0, _, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xFE, 0xFF, ..] | [0, 1..=255, 0, ..] => utf16(bytes, u16::from_be_bytes),
        _ => string_from_bytes(bytes),
    };
    text.trim_start_matches('\u{FEFF}').trim_end_matches('\x1A').replace("\r\n", "\n").replace('\r', "\n")
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    String::from_utf16_lossy(&bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>())
}

fn utf32(bytes: &[u8], unit: fn([u8; 4]) -> u32) -> String {
    bytes.as_chunks().0.iter().map(|&quad| char::from_u32(unit(quad)).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

/// Whether it holds no control character but white space.
pub(crate) fn is_printable(text: &str) -> bool {
    text.chars().all(|character| !character.is_ascii_control() || character.is_whitespace())
}
