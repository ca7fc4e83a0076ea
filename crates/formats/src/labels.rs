//! The names of a classifier's classes.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use crate::content::decode_text;
use crate::{Content, Error, Result};

type Labels = BTreeMap<usize, String>;

/// Reads labels by class: one on each line, after an index or a WordNet id if any, or a JSON list or object.
///
/// A Hugging Face `config.json` counts too.
pub fn read_labels(path: &Path) -> Result<Labels> {
    let bytes = std::fs::read(path).map_err(Error::io(path))?;
    match Content::of(&bytes) {
        // UTF-16 without a byte order mark can pass for either of the last two. The decoder says how to save it.
        Content::Text | Content::Binary | Content::Database => parse(&decode_text(&bytes, path)?, path),
        other => Err(other.instead_of("a list of labels", path)),
    }
}

fn parse(text: &str, path: &Path) -> Result<Labels> {
    let mut start = text.trim_start();
    while start.starts_with("```") || start.starts_with("//") {
        start = start.split_once('\n').unwrap_or_default().1.trim_start();
    }
    // JSON under a fence or a comment is thus refused by the JSON parser, and not taken for a label on each line.
    let labels = if is_json(start) { parse_json(text, path)? } else { parse_lines(text, path)? };
    if labels.is_empty() { Err(Error::new(path, "it holds no labels")) } else { Ok(labels) }
}

/// Whether the text opens as a list or a map of strings does. A first label such as `[PAD]` does not.
fn is_json(text: &str) -> bool {
    let Some(inside) = text.trim_start().strip_prefix(['[', '{']) else { return false };
    inside.trim_start().starts_with(['"', '\'', '[', '{', ']', '}'])
}

fn parse_json(text: &str, path: &Path) -> Result<Labels> {
    let json: Value =
        serde_json::from_str(text).map_err(|error| Error::new(path, format!("it is not valid JSON: {error}")))?;
    let labels = match json.get("id2label").unwrap_or(&json) {
        Value::Array(list) => list.iter().enumerate().map(|(index, value)| Some((index, json_label(value)?))).collect(),
        Value::Object(map) => {
            map.iter().map(|(index, value)| Some((index.parse().ok()?, json_label(value)?))).collect()
        }
        _ => None,
    };
    labels.ok_or_else(|| Error::new(path, "the JSON is no list of labels, and no map from indices to labels"))
}

/// Keras lists each class as its WordNet id and its name.
fn json_label(value: &Value) -> Option<String> {
    let name = match value {
        Value::Array(parts) => parts.last()?,
        other => other,
    };
    name.as_str().map(str::to_owned)
}

fn parse_lines(text: &str, path: &Path) -> Result<Labels> {
    let lines: Vec<_> = text.trim_end().lines().flat_map(|line| line.split('\r')).map(str::trim).collect();
    let mut entries = Vec::new();
    let mut unnumbered = Vec::new();
    for (line, number) in lines.iter().zip(1..) {
        // The braces are those of a Python dictionary.
        let bare = line.trim_start_matches('{').trim_end_matches('}').trim();
        match Entry::parse(bare, number) {
            Some(entry) => entries.push(entry),
            None if bare.trim_matches(Entry::SEPARATORS).is_empty() => {}
            None => unnumbered.push((number, line)),
        }
    }
    if entries.len() <= unnumbered.len() || !are_indices(&entries, path)? {
        return Ok(lines.iter().map(|line| without_wordnet_id(line).to_owned()).enumerate().collect());
    }
    if let Some((number, line)) = unnumbered.first() {
        return Err(Error::new(path, format!("line {number}, {line:?}, has no index, but most lines have one"))
            .help("remove the line, or give it an index"));
    }
    let mut labels = Labels::new();
    for Entry { line, index, label, .. } in entries {
        if labels.insert(index, without_wordnet_id(label).into()).is_some() {
            return Err(Error::new(path, format!("line {line} repeats the index {index}")));
        }
    }
    Ok(labels)
}

/// A line that starts with a number: `7 cock`, `7: cock`, `7,cock`, or `7: 'cock',` from a Python dictionary.
struct Entry<'a> {
    line: usize,
    index: usize,
    label: &'a str,
    /// Whether a tab or a punctuation mark sets the number apart. `30 km/h` and `16:9` could be labels as they stand.
    is_set_apart: bool,
}

impl<'a> Entry<'a> {
    const SEPARATORS: [char; 4] = [':', ',', ';', '\t'];

    fn parse(text: &'a str, line: usize) -> Option<Self> {
        let (digits, rest) = match text.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => text.split_at(text.find(|letter: char| !letter.is_ascii_digit())?),
        };
        let (label, is_set_apart) = match rest.trim_start_matches(' ').strip_prefix(Self::SEPARATORS) {
            Some(label) => (label, !label.starts_with(|letter: char| letter.is_ascii_digit())),
            None => (rest.strip_prefix(char::is_whitespace)?, false),
        };
        let label = label.trim().trim_end_matches(',');
        let unquoted = ['\'', '"'].iter().find_map(|&quote| label.strip_prefix(quote)?.strip_suffix(quote));
        Some(Self { line, index: digits.parse().ok()?, label: unquoted.unwrap_or(label), is_set_apart })
    }
}

/// Whether the numbers that open the lines are the classes' indices, and not parts of the labels.
fn are_indices(entries: &[Entry<'_>], path: &Path) -> Result<bool> {
    if entries.iter().all(|entry| entry.is_set_apart) {
        return Ok(true);
    }
    let lowest = entries.iter().map(|entry| entry.index).min().unwrap_or_default();
    let highest = entries.iter().map(|entry| entry.index).max().unwrap_or_default();
    if lowest > 1 {
        return Ok(false);
    }
    // COCO has 80 classes with indices up to 90. Coins worth 1, 2, 5 and 10 have numbers that are no indices.
    if highest - lowest < entries.len() + entries.len().div_ceil(4) {
        return Ok(true);
    }
    let problem = format!("its lines start with numbers from {lowest} to {highest}, which may be indices or labels");
    Err(Error::new(path, problem).help("put a colon after each index, or write the labels as a JSON list"))
}

fn without_wordnet_id(line: &str) -> &str {
    let is_id =
        |word: &str| word.len() == 9 && word.starts_with('n') && word.bytes().skip(1).all(|byte| byte.is_ascii_digit());
    match line.split_once(char::is_whitespace) {
        Some((word, label)) if is_id(word) => label.trim_start(),
        _ => line,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: impl AsRef<[u8]>) -> std::result::Result<Vec<(usize, String)>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let labels = read_labels(file.path());
        labels.map(Vec::from_iter).map_err(|error| format!("{}; {}", error.problem, error.help.unwrap_or_default()))
    }

    fn utf16(text: &str) -> Vec<u8> {
        text.encode_utf16().flat_map(u16::to_le_bytes).collect()
    }

    #[test]
    fn every_usual_shape_gives_the_same_labels() {
        let shapes = [
            "tench, Tinca\ncafé\n\n",
            "n01440764 tench, Tinca\nn01443537 café",
            "n01440764\u{A0}tench, Tinca\nn01443537\tcafé",
            "1 café\n0 tench, Tinca",
            "0,\"tench, Tinca\"\n1,café",
            "\"0\";\"tench, Tinca\"\n;\n\"1\";\"café\"",
            "{0: 'tench, Tinca',\n 1: \"café\"}",
            "{\n 0: 'tench, Tinca',\n 1: 'café',\n}",
            r#"["tench, Tinca", "café"]"#,
            r#"{"0": ["n01440764", "tench, Tinca"], "1": ["n01443537", "café"]}"#,
            r#"{"model_type": "resnet", "id2label": {"1": "café", "0": "tench, Tinca"}}"#,
        ];
        for shape in shapes {
            let windows = format!("\u{FEFF}{}", shape.replace('\n', "\r\n"));
            for bytes in [shape.as_bytes(), windows.as_bytes(), &utf16(&windows), shape.replace('\n', "\r").as_bytes()]
            {
                assert_eq!(read(bytes).unwrap(), [(0, "tench, Tinca".into()), (1, "café".into())], "{shape}");
            }
        }
    }

    #[test]
    fn any_text_is_a_label_and_keeps_its_place() {
        let lists: [&[&str]; 6] = [
            &["30 km/h", "", "50 km/h"],
            &["a", "//", "```", "#", "b"],
            &["<unk>", "<s>", "a"],
            &["[PAD]", "[CLS]", "a"],
            &["4:3", "16:9"],
            &["0", "1", "2"],
        ];
        for list in lists {
            let wanted: Vec<_> = list.iter().map(|&label| label.to_owned()).enumerate().collect();
            assert_eq!(read(list.join("\n")).unwrap(), wanted);
        }
    }

    #[test]
    fn indices_may_have_gaps() {
        for (text, indices) in
            [("1 a\n2 b\n4 c", [1, 2, 4]), ("3: a\n70: b\n900: c", [3, 70, 900]), ("2\ta\n4\tb\n6\tc", [2, 4, 6])]
        {
            let wanted: Vec<_> = indices.into_iter().zip(["a", "b", "c"].map(String::from)).collect();
            assert_eq!(read(text).unwrap(), wanted);
        }
    }

    #[test]
    fn what_is_ambiguous_is_an_error_that_names_the_cause() {
        let cases: [(&[u8], &str); 8] = [
            (b"tea\ncaf\xE9\n", "line 2 is not UTF-8 text; save the file as UTF-8"),
            (&utf16("tea\ncoffee"), "save the file as UTF-8"),
            (b"1 cent\n2 cent\n5 cent\n10 cent", "may be indices or labels"),
            (b"id,name\n0,cat\n1,dog", "line 1, \"id,name\", has no index"),
            (b"0: cat\n1: dog\n1: eel", "line 3 repeats the index 1"),
            (b"```json\n[\"tench\"]\n```", "not valid JSON"),
            (b"[\"tench\", ", "not valid JSON"),
            (b"\n<!DOCTYPE html>\n<html>", "a web page"),
        ];
        for (bytes, cause) in cases {
            let message = read(bytes).unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }
}
