//! Draws a net as SVG, for `demitasse inspect --graph`.
//!
//! A box is an operator, with the shapes of its weights and of its results. Weights have no boxes of their own, and
//! neither have the operators that only compute constants or sizes: in a transformer those are half of all nodes.

use std::collections::{HashMap, VecDeque};

use demitasse_graph::ssa::free_inputs;
use demitasse_proto::OperatorDef;
use demitasse_runtime::Fact;

use super::census::{Census, volume};
use super::diagram::{self, Block};
use super::report::printable;
use crate::Port;

const MAX_LINE_LETTERS: usize = 44;
/// The most shapes of weights, and of results, in one box.
const MAX_SHAPES: usize = 3;
/// An arrow across more rows could not be followed by eye, and many such make the layout slow. So the boxes at its two
/// ends name the blob instead.
const MAX_ARROW_ROWS: usize = 24;

// Colours, as RGBA.
const PORT: u32 = 0xFFF1C2FF;
const WITH_WEIGHTS: u32 = 0xD6E6FAFF;
const PLAIN: u32 = 0xF3F4F6FF;
const UNSUPPORTED: u32 = 0xFAD1D1FF;

struct Drawing<'a> {
    census: &'a Census,
    blocks: Vec<Block>,
    /// For each block, one more than the row of its lowest source.
    rows: Vec<usize>,
    /// The box that last wrote each blob. A constant has none.
    writers: HashMap<&'a str, usize>,
    /// The shape of each weight, or of what is computed from weights alone.
    weights: HashMap<&'a str, String>,
    /// For each blob, the facts of the values that are still to be written to it, in order.
    facts: HashMap<&'a str, VecDeque<&'a Fact>>,
}

/// `facts` are those of [`demitasse_compiler::Model::value_facts`], or none if the model cannot be loaded.
pub(super) fn svg(census: &Census, inputs: &[Port], outputs: &[Port], facts: &[(String, Fact)]) -> String {
    let weights = census.filled.iter().filter(|(_, shape)| volume(shape) > 1 && shape.len() > 1);
    let mut drawing = Drawing {
        census,
        blocks: Vec::new(),
        rows: Vec::new(),
        writers: HashMap::new(),
        weights: weights.map(|(name, shape)| (name.as_str(), format!("{shape:?}"))).collect(),
        facts: facts_by_blob(&census.net.op, facts),
    };
    for input in inputs {
        let fact = facts.iter().find(|(name, _)| *name == input.name);
        let lines = fact.map_or_else(|| vec![input.to_string()], |(name, fact)| vec![name.clone(), fact.to_string()]);
        let node = drawing.add_block(lines, PORT, &[]);
        drawing.writers.insert(&input.name, node);
        drawing.weights.remove(input.name.as_str());
    }
    census.net.op.iter().for_each(|operator| drawing.add_operator(operator));
    for output in outputs {
        drawing.add_block(vec![output.name.clone()], PORT, &[&output.name]);
    }
    diagram::svg(&drawing.blocks)
}

/// Gives each write to a blob its facts. A blob is left out if the model has dropped some of its writes.
fn facts_by_blob<'a>(operators: &[OperatorDef], facts: &'a [(String, Fact)]) -> HashMap<&'a str, VecDeque<&'a Fact>> {
    let mut write_counts = HashMap::<&str, usize>::new();
    for name in operators.iter().flat_map(|operator| &operator.output) {
        *write_counts.entry(name).or_default() += 1;
    }
    let mut queues = HashMap::<_, VecDeque<_>>::new();
    for (name, fact) in facts {
        queues.entry(name.as_str()).or_default().push_back(fact);
    }
    // A blob that is read before it is written starts with the facts of that first value.
    for name in free_inputs(operators) {
        queues.get_mut(name).and_then(VecDeque::pop_front);
    }
    queues.retain(|name, queue| write_counts.get(name) == Some(&queue.len()));
    queues
}

/// The blobs that an operator reads, with those that only the nets in its arguments name.
fn reads(operator: &OperatorDef) -> Vec<&str> {
    let nets = operator.arg.iter().filter_map(|argument| argument.n.as_deref());
    let inner = nets.flat_map(|net| &net.op).flat_map(reads);
    operator.input.iter().map(String::as_str).chain(inner).collect()
}

/// A line cut to its end, which tells the most in a name such as `/encoder/layer.0/output`.
fn shortened(line: &str, max_letters: usize) -> String {
    let letters: Vec<_> = printable(line).chars().collect();
    match letters.len().checked_sub(max_letters) {
        Some(surplus @ 1..) => format!("…{}", String::from_iter(&letters[surplus + 1..])),
        _ => String::from_iter(letters),
    }
}

impl<'a> Drawing<'a> {
    fn add_operator(&mut self, operator: &'a OperatorDef) {
        let reads = reads(operator);
        let weights: Vec<_> =
            operator.input.iter().filter_map(|name| self.weights.get(name.as_str()).cloned()).collect();
        let next_fact = |name: &String| self.facts.get_mut(name.as_str())?.pop_front();
        let mut results: Vec<_> = operator.output.iter().filter_map(next_fact).collect();
        results.retain(|fact| fact.dims.is_some() || fact.dtype.is_some());
        let is_unsupported = self.census.unsupported.contains_key(operator.kind());
        let is_constant = if results.is_empty() {
            !reads.iter().any(|name| self.writers.contains_key(name))
        } else {
            results.iter().all(|fact| fact.value.is_some())
        };
        if is_constant && !is_unsupported {
            for name in &operator.output {
                self.writers.remove(name.as_str());
                self.weights.extend(weights.first().map(|shape| (name.as_str(), shape.clone())));
            }
            return;
        }

        let mut lines = vec![operator.kind().to_owned()];
        lines.extend(weights.iter().take(MAX_SHAPES).map(|shape| format!("weights {shape}")));
        lines.extend(results.iter().take(MAX_SHAPES).map(|fact| fact.to_string()));
        let colour = match (is_unsupported, weights.is_empty()) {
            (true, _) => UNSUPPORTED,
            (_, false) => WITH_WEIGHTS,
            _ => PLAIN,
        };
        let node = self.add_block(lines, colour, &reads);
        for name in &operator.output {
            self.writers.insert(name, node);
            self.weights.remove(name.as_str());
        }
    }

    fn add_block(&mut self, mut lines: Vec<String>, colour: u32, reads: &[&str]) -> usize {
        let mut writers: Vec<_> = reads.iter().filter_map(|name| Some((*self.writers.get(name)?, *name))).collect();
        writers.sort();
        writers.dedup();
        let row = writers.iter().map(|&(writer, _)| self.rows[writer] + 1).max().unwrap_or(0);
        let mut sources = Vec::new();
        for (writer, name) in writers {
            let source = &mut self.blocks[writer];
            if row - self.rows[writer] <= MAX_ARROW_ROWS {
                sources.push(writer);
                continue;
            }
            let name = shortened(name, MAX_LINE_LETTERS - "from ".len());
            let mention = format!("as {name}");
            if source.colour != PORT && !source.lines.contains(&mention) {
                source.lines.push(mention);
            }
            lines.push(format!("from {name}"));
        }
        sources.dedup();
        let lines = lines.iter().map(|line| shortened(line, MAX_LINE_LETTERS)).collect();
        self.blocks.push(Block { lines, colour, sources });
        self.rows.push(row);
        self.blocks.len() - 1
    }
}
