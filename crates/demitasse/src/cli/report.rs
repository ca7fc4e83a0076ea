//! What the commands print.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};

use crate::Port;

/// A command's result, in both its forms.
pub(super) struct Report {
    pub text: String,
    pub json: Value,
}

/// A bar on standard error, which shows only on a terminal and leaves no trace.
pub(super) fn progress_bar(label: &'static str, length: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {bar:30} {pos}/{len}").unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(length as u64).with_style(style).with_message(label).with_finish(ProgressFinish::AndClear)
}

/// Text from a file, with its control characters escaped so that it cannot drive the terminal.
pub(super) fn printable(text: &str) -> String {
    // These turn the direction of the text that follows.
    let is_active =
        |letter: char| letter.is_control() || matches!(letter, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|letter| if is_active(letter) { letter.escape_debug().collect() } else { letter.to_string() })
        .collect()
}

/// Indented columns. Each character of `alignment` is `<` or `>`.
pub(super) fn table(alignment: &str, rows: &[Vec<String>]) -> String {
    let rows: Vec<Vec<_>> = rows.iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    let widths: Vec<_> = (0..alignment.len())
        .map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0))
        .collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(alignment.chars().zip(&widths));
        let line: String = cells
            .map(
                |(cell, (side, &width))| {
                    if side == '<' { format!("  {cell:<width$}") } else { format!("  {cell:>width$}") }
                },
            )
            .collect();
        format!("{}\n", line.trim_end())
    };
    rows.iter().map(line).collect()
}

/// A count such as `11.69 M`.
pub(super) fn metric(count: usize) -> String {
    match [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter().find(|(unit, _)| count as f64 >= *unit) {
        Some((unit, prefix)) => format!("{:.2} {prefix}", count as f64 / unit),
        None => count.to_string(),
    }
}

pub(super) fn port_json(port: &Port) -> Value {
    json!({ "name": port.name, "dtype": port.dtype.map(|dtype| dtype.name()), "shape": port.shape })
}
