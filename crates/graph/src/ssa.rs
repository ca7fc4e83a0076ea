//! Single-assignment form: each write makes a new version of a blob.

use std::collections::{BTreeSet, HashMap, HashSet};

use demitasse_proto::OperatorDef;

/// A blob's name, and how many writes it has had. An input of the net has had none.
pub type Versioned<'a> = (&'a str, usize);

/// What one operator reads and writes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Assignment<'a> {
    pub inputs: Vec<Versioned<'a>>,
    pub outputs: Vec<Versioned<'a>>,
}

/// The assignments of `operators`. `versions` holds those to start from, and ends with the last one of every blob.
pub fn assignments<'a>(operators: &'a [OperatorDef], versions: &mut HashMap<&'a str, usize>) -> Vec<Assignment<'a>> {
    let mut advance = |names: &'a [String], writes: usize| -> Vec<Versioned<'a>> {
        let versioned = names.iter().map(|name| {
            let version = versions.entry(name).or_default();
            *version += writes;
            (name.as_str(), *version)
        });
        versioned.collect()
    };
    let assignment = |operator: &'a OperatorDef| Assignment {
        inputs: advance(&operator.input, 0),
        outputs: advance(&operator.output, 1),
    };
    operators.iter().map(assignment).collect()
}

/// The position of the operator that writes each version.
pub fn writers<'a>(assignments: &[Assignment<'a>]) -> HashMap<Versioned<'a>, usize> {
    let positions = assignments.iter().enumerate();
    positions.flat_map(|(position, each)| each.outputs.iter().map(move |&output| (output, position))).collect()
}

/// The positions of the operators that are needed to compute `outputs` when `inputs` are given.
pub fn operators_between(assignments: &[Assignment], inputs: &[Versioned], outputs: &[Versioned]) -> BTreeSet<usize> {
    let (writers, given): (_, HashSet<_>) = (writers(assignments), inputs.iter().collect());
    let mut needed = BTreeSet::new();
    let mut wanted = outputs.to_vec();
    while let Some(blob) = wanted.pop() {
        if let Some(&position) = writers.get(&blob)
            && !given.contains(&blob)
            && needed.insert(position)
        {
            wanted.extend(&assignments[position].inputs);
        }
    }
    needed
}

/// The blobs that are read before they are written, each once, in the order of their first use.
pub fn free_inputs<'a>(operators: impl IntoIterator<Item = &'a OperatorDef>) -> Vec<&'a str> {
    let mut seen = HashSet::new();
    let mut free = Vec::new();
    for operator in operators {
        free.extend(operator.input.iter().map(String::as_str).filter(|&name| seen.insert(name)));
        seen.extend(operator.output.iter().map(String::as_str));
    }
    free
}

/// The blobs whose last write nothing reads, in the order of those writes.
pub(crate) fn unread_outputs(operators: &[OperatorDef]) -> Vec<&str> {
    let mut seen = HashSet::new();
    let mut unread = Vec::new();
    for operator in operators.iter().rev() {
        unread.extend(operator.output.iter().rev().map(String::as_str).filter(|&name| seen.insert(name)));
        seen.extend(operator.input.iter().map(String::as_str));
    }
    unread.reverse();
    unread
}
