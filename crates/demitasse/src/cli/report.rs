//! What the commands print.

use std::time::Duration;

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

/// [`progress_bar`] for work whose length is not known. It shows the time so far, until it is dropped.
pub(super) fn spinner(label: &'static str) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{spinner} {msg} {elapsed}").unwrap_or_else(|_| ProgressStyle::default_spinner());
    let spinner =
        ProgressBar::new_spinner().with_style(style).with_message(label).with_finish(ProgressFinish::AndClear);
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(Duration::from_millis(120));
    }
    spinner
}

/// Shortens a long list of named things, each with a remark such as its shape, to a few lines.
///
/// Those with one remark whose names differ only in their numbers share a line. The JSON form lists them all.
pub(super) fn folded(items: &[(&str, String)]) -> Vec<String> {
    const MAX_LINES: usize = 8;
    let line = |(name, remark): &(&str, String)| format!("{name:?} {remark}");
    if items.len() <= MAX_LINES {
        return items.iter().map(line).collect();
    }
    let pattern = |name: &str| {
        let mut letters: Vec<_> =
            name.chars().map(|letter| if letter.is_ascii_digit() { '*' } else { letter }).collect();
        letters.dedup_by(|a, b| (*a, *b) == ('*', '*'));
        String::from_iter(letters)
    };
    let mut groups: Vec<(String, &(&str, String), usize)> = Vec::new();
    for item in items {
        let own = pattern(item.0);
        match groups.iter_mut().find(|(pattern, first, _)| *pattern == own && first.1 == item.1) {
            Some((.., count)) => *count += 1,
            None => groups.push((own, item, 1)),
        }
    }
    let (shown, others) = groups.split_at(groups.len().min(MAX_LINES));
    let mut lines = Vec::new();
    for (pattern, first, count) in shown {
        lines.push(if *count == 1 { line(first) } else { format!("{pattern:?} {} ({count} of them)", first.1) });
    }
    if !others.is_empty() {
        lines.push(format!("and {} more", others.iter().map(|(.., count)| count).sum::<usize>()));
    }
    lines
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
