//! Prints a model's regions and their steps, for `demitasse inspect --plan`.

use demitasse_compiler::{RegionOutline, StepOutline};
use serde_json::{Value, json};

use super::report::table;

/// A heading for each region, and under it a line for each step: the action, the operators and the blob written.
pub(super) fn text(regions: &[RegionOutline]) -> String {
    let mut text = String::new();
    for (index, region) in regions.iter().enumerate() {
        let row = |step: &StepOutline| vec![step.action.into(), step.operators.clone(), step.output.clone()];
        let mut body = table("<<<", &Vec::from_iter(region.steps.iter().map(row)));
        for (title, side) in sides(region) {
            body += &format!("  {title}\n{}", indented(&self::text(side)));
        }
        text += &format!("  region {}: {}\n{}", index + 1, region.backend, indented(&body));
    }
    text
}

/// The sides of a branch or the body of a loop, each with its title.
fn sides(region: &RegionOutline) -> impl Iterator<Item = (&str, &Vec<RegionOutline>)> {
    let titles: &[&str] = if region.sides.len() == 1 { &["body"] } else { &["then", "else"] };
    titles.iter().copied().zip(&region.sides)
}

fn indented(text: &str) -> String {
    text.lines().map(|line| format!("  {line}\n")).collect()
}

pub(super) fn json(regions: &[RegionOutline]) -> Value {
    let step =
        |step: &StepOutline| json!({ "action": step.action, "operators": step.operators, "output": step.output });
    let region = |region: &RegionOutline| {
        let mut fields = json!({ "backend": region.backend, "steps": Value::from_iter(region.steps.iter().map(step)) });
        for (title, side) in sides(region) {
            fields[title] = json(side);
        }
        fields
    };
    regions.iter().map(region).collect()
}
