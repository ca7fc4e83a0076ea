//! A graph as text, with a line for each node: `y = Conv(x, w, kernel=3)`. `{:#}` adds what is known of each value.

use std::collections::HashMap;
use std::fmt;

use demitasse_proto::Argument;

use crate::{Block, Graph, Node, ValueId};

/// A longer list in an argument is shown by its length.
const MAX_LISTED: usize = 8;

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The second value of a blob is `name.1`, and so on.
        let mut counts = HashMap::<&str, usize>::new();
        let mut labels = Vec::new();
        for name in &self.names {
            let count = counts.entry(name).or_default();
            labels.push(if *count == 0 { name.clone() } else { format!("{name}.{count}") });
            *count += 1;
        }
        Printer { graph: self, labels }.block(f, &self.body, "")
    }
}

struct Printer<'g> {
    graph: &'g Graph,
    labels: Vec<String>,
}

impl Printer<'_> {
    fn block(&self, f: &mut fmt::Formatter<'_>, block: &Block, indent: &str) -> fmt::Result {
        for &node in &block.nodes {
            self.node(f, &self.graph[node], indent)?;
        }
        writeln!(f, "{indent}return {}", self.labels(&block.outputs).join(", "))
    }

    fn node(&self, f: &mut fmt::Formatter<'_>, node: &Node, indent: &str) -> fmt::Result {
        let mut operands = self.labels(&node.inputs);
        operands.extend(node.operator.definition().arg.iter().filter_map(argument));
        let outputs = self.labels(&node.outputs).join(", ");
        let assignment = if outputs.is_empty() { "" } else { " = " };
        write!(f, "{indent}{outputs}{assignment}{}({})", node.kind(), operands.join(", "))?;
        if f.alternate() && !node.outputs.is_empty() {
            let facts: Vec<_> = node.outputs.iter().map(|&output| self.graph.facts[output].to_string()).collect();
            write!(f, "  # {}", facts.join(", "))?;
        }
        writeln!(f)?;
        let body = format!("body({})", self.labels(&node.parameters).join(", "));
        let titles = if node.is_branch() { vec!["then", "else"] } else { vec![body.as_str()] };
        for (title, side) in titles.into_iter().zip(&node.blocks) {
            writeln!(f, "{indent}{title}")?;
            self.block(f, side, &format!("{indent}    "))?;
        }
        Ok(())
    }

    fn labels(&self, values: &[ValueId]) -> Vec<String> {
        values.iter().map(|&value| self.labels[value].clone()).collect()
    }
}

/// An argument as `name=value`, unless it is a net.
fn argument(argument: &Argument) -> Option<String> {
    let length = argument.ints.len() + argument.floats.len() + argument.strings.len();
    let value = match argument {
        Argument { i: Some(value), .. } => value.to_string(),
        Argument { f: Some(value), .. } => format!("{value:?}"),
        Argument { s: Some(value), .. } => format!("{:?}", String::from_utf8_lossy(value)),
        Argument { n: Some(_), .. } => return None,
        Argument { strings, .. } if length > MAX_LISTED || !strings.is_empty() => format!("[{length} values]"),
        Argument { floats, .. } if !floats.is_empty() => format!("{floats:?}"),
        Argument { ints, .. } => format!("{ints:?}"),
    };
    Some(format!("{}={value}", argument.name()))
}
