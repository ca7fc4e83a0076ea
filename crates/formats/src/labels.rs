//! The names of a classifier's classes.

use std::collections::BTreeMap;
use std::path::Path;

use demitasse_proto::string_to_bytes;
use serde_json::Value;

use crate::room::check_room;
use crate::{Content, Error, Result, text};

/// Reads labels by class: one on each line, after an index or a WordNet id if any, or a JSON list or object.
///
/// A Hugging Face `config.json` counts too.
pub fn read_labels(path: &Path) -> Result<BTreeMap<usize, String>> {
    let bytes = std::fs::read(path).map_err(Error::io(path))?;
    match Content::of(&bytes) {
        Content::Text => {
            // An empty line costs one byte in the file, and dozens in the lists of lines.
            check_room(bytes.len() as u64 * 128).map_err(Error::no_memory(path))?;
            parse(&text::decode(&bytes).map_err(Error::no_memory(path))?).map_err(|problem| Error::new(path, problem))
        }
        Content::Binary => {
            Err(Error::new(path, "the file holds control characters, but a list of labels is plain text"))
        }
        other => Err(other.instead_of("a list of labels", path)),
    }
}

fn parse(text: &str) -> std::result::Result<BTreeMap<usize, String>, String> {
    // What is not UTF-8 is taken for Latin-1, the commonest older encoding.
    let text = String::from_utf8(string_to_bytes(text).into_owned())
        .unwrap_or_else(|error| error.as_bytes().iter().copied().map(char::from).collect());
    // JSON is often pasted with a fence around it, or under a comment.
    let is_wrapping = |line: &str| line.starts_with("```") || line.starts_with("//");
    let text = text.lines().filter(|line| !is_wrapping(line)).collect::<Vec<_>>().join("\n");
    let lines: Vec<_> = text.trim_end().lines().map(str::trim).collect();
    let entries =
        lines.iter().map(|line| line.trim_start_matches('{').trim_end_matches('}')).filter(|line| !line.is_empty());
    let numbered: Option<Vec<_>> = entries.map(numbered).collect();
    // Labels may begin with numbers themselves, so those count as indices only if they run from zero or one.
    let numbered = numbered.filter(|entries| {
        let mut indices: Vec<_> = entries.iter().map(|(index, _)| *index).collect();
        indices.sort_unstable();
        indices.first().is_some_and(|&first| first <= 1 && indices.iter().copied().eq(first..first + indices.len()))
    });
    match (text.trim_start().starts_with(['[', '{']).then(|| serde_json::from_str(&text)), numbered) {
        (Some(Ok(json)), _) => {
            from_json(&json).ok_or_else(|| "the JSON is no list of labels, and no map from indices to labels".into())
        }
        (_, Some(entries)) => Ok(entries.into_iter().collect()),
        (Some(Err(error)), None) => Err(format!("it is not valid JSON: {error}")),
        (None, None) if lines.is_empty() => Err("it holds no labels".into()),
        (None, None) => Ok(lines.into_iter().map(|line| without_wordnet_id(line).to_owned()).enumerate().collect()),
    }
}

/// Reads `7 cock`, `7: cock`, or a line of a Python dictionary.
fn numbered(line: &str) -> Option<(usize, String)> {
    let (index, label) = line.split_once(|letter: char| letter.is_whitespace() || ":,".contains(letter))?;
    let label = label.trim().trim_end_matches(',');
    let unquoted = ['\'', '"'].iter().find_map(|&quote| label.strip_prefix(quote)?.strip_suffix(quote));
    Some((index.parse().ok()?, without_wordnet_id(unquoted.unwrap_or(label)).to_owned()))
}

fn without_wordnet_id(line: &str) -> &str {
    let is_id =
        |word: &str| word.len() == 9 && word.starts_with('n') && word.bytes().skip(1).all(|byte| byte.is_ascii_digit());
    line.split_once(char::is_whitespace).filter(|(word, _)| is_id(word)).map_or(line, |(_, label)| label.trim_start())
}

fn from_json(json: &Value) -> Option<BTreeMap<usize, String>> {
    // Keras lists each class as its WordNet id and its name.
    let label = |value: &Value| Some(value.as_array().map_or(Some(value), |parts| parts.last())?.as_str()?.to_owned());
    match json.get("id2label").unwrap_or(json) {
        Value::Array(labels) => labels.iter().enumerate().map(|(index, value)| Some((index, label(value)?))).collect(),
        Value::Object(labels) => {
            labels.iter().map(|(index, value)| Some((index.parse().ok()?, label(value)?))).collect()
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_shape_gives_the_same_labels() {
        let shapes = [
            "tench, Tinca\ncafé\n\n",
            "n01440764 tench, Tinca\nn01443537 café",
            "```json\n// classes\n[\"tench, Tinca\", \"café\"]\n```",
            "n01440764\u{A0}tench, Tinca\nn01443537\tcafé",
            "1 café\n0 tench, Tinca",
            "{0: 'tench, Tinca',\n 1: \"café\"}",
            r#"["tench, Tinca", "café"]"#,
            r#"{"0": ["n01440764", "tench, Tinca"], "1": ["n01443537", "café"]}"#,
            r#"{"model_type": "resnet", "id2label": {"1": "café", "0": "tench, Tinca"}}"#,
        ];
        for shape in shapes {
            let windows = shape.replace('\n', "\r\n");
            let utf16: Vec<u8> = format!("\u{FEFF}{windows}").encode_utf16().flat_map(u16::to_le_bytes).collect();
            let latin1: Vec<u8> = shape.chars().map(|character| character as u8).collect();
            for bytes in [shape.as_bytes(), &utf16, &latin1] {
                assert_eq!(
                    parse(&text::decode(bytes).unwrap()).unwrap(),
                    [(0, "tench, Tinca".into()), (1, "café".into())].into(),
                    "{shape}"
                );
            }
        }
    }

    #[test]
    fn numbers_within_labels_and_blank_lines_keep_their_place() {
        assert_eq!(parse("30 km/h\n\n50 km/h").unwrap().into_values().collect::<Vec<_>>(), ["30 km/h", "", "50 km/h"]);
        assert!(parse(r#"["tench", "#).is_err());
    }
}
