//! `Einsum`, as transpositions and matrix products. The operands are joined from left to right.

use demitasse_ops::compose::{Val, op};
use demitasse_runtime::{Error, Result, ensure, fail};

use super::layers::product;
use super::{Node, Rules};

pub(super) const RULES: Rules = &[("Einsum", einsum)];

/// The name of an axis. Those under an ellipsis sort first, in their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// An axis under the ellipsis, counted back from its end as a negative number.
    Broadcast(i64),
    Letter(char),
}

/// The labels of one term, whose ellipsis stands for the number of axes that `covered` gives for its count of letters.
fn labels(term: &str, covered: impl FnOnce(i64) -> Result<i64>) -> Result<Vec<Label>> {
    let letters = |text: &str| {
        ensure!(text.chars().all(|letter| letter.is_ascii_alphabetic()), "the term {term:?} must be letters");
        Ok(text.chars().map(Label::Letter).collect::<Vec<_>>())
    };
    let Some((before, after)) = term.split_once("...") else { return letters(term) };
    let (before, after) = (letters(before)?, letters(after)?);
    let count = covered((before.len() + after.len()) as i64)?;
    Ok(before.into_iter().chain((-count..0).map(Label::Broadcast)).chain(after).collect())
}

/// A value, with a label for each axis.
struct Operand<'b> {
    value: Val<'b>,
    labels: Vec<Label>,
}

impl<'b> Operand<'b> {
    fn axis(&self, label: Label) -> Option<i64> {
        self.labels.iter().position(|&own| own == label).map(|axis| axis as i64)
    }

    fn has(&self, label: Label) -> bool {
        self.labels.contains(&label)
    }

    fn sizes(&self, labels: &[Label]) -> Vec<Val<'b>> {
        labels.iter().filter_map(|&label| Some(self.value.size(self.axis(label)?))).collect()
    }

    fn volume(&self, labels: &[Label]) -> Val<'b> {
        self.sizes(labels).into_iter().reduce(|a, b| a * b).unwrap_or_else(|| self.value.builder.integer(1))
    }

    /// The value with its axes in this order.
    fn arranged(&self, order: &[Label]) -> Val<'b> {
        let axes: Vec<_> = order.iter().filter_map(|&label| self.axis(label)).collect();
        if axes.is_sorted() { self.value } else { self.value.transpose(&axes) }
    }

    /// Takes the diagonal wherever a label comes twice.
    fn without_repeats(mut self) -> Self {
        let builder = self.value.builder;
        while let Some(second) = (1..self.labels.len()).find(|&axis| self.labels[..axis].contains(&self.labels[axis])) {
            let label = self.labels[second];
            let pair = [self.axis(label).unwrap_or_default(), second as i64];
            let others: Vec<_> = (0..self.labels.len() as i64).filter(|axis| !pair.contains(axis)).collect();
            let square = self.value.transpose(&[&pair[..], &others].concat());
            let side = square.size(0);
            let flat = square.reshape_to(&[side * side, square.shape().slice(0, 2, i64::MAX, 1)]);
            self.value = flat.gather(0, side.count_up() * (side + builder.integer(1)));
            self.labels = [label].into_iter().chain(others.iter().map(|&axis| self.labels[axis as usize])).collect();
        }
        self
    }

    /// Sums over the axes whose labels are not needed.
    fn summed(mut self, is_needed: impl Fn(Label) -> bool) -> Self {
        let axes: Vec<_> =
            (0..).zip(&self.labels).filter(|(_, label)| !is_needed(**label)).map(|(axis, _)| axis).collect();
        if !axes.is_empty() {
            self.value = self.value.reduce("Sum", &axes).through(op("Squeeze").with("dims", axes));
            self.labels.retain(|&label| is_needed(label));
        }
        self
    }

    /// Repeats each of these axes that has the size 1, where the other operand's is longer.
    fn broadcast(&mut self, labels: &[Label], other: &Self) {
        let may_be_one = |&label: &Label| {
            self.axis(label).and_then(|axis| self.value.declared_size(axis)).is_none_or(|size| size == 1)
        };
        let uncertain: Vec<_> = labels.iter().copied().filter(may_be_one).collect();
        if !uncertain.is_empty() {
            let one = self.value.builder.integer(1);
            let size = |label: &Label| if uncertain.contains(label) { other.volume(&[*label]) } else { one };
            self.value = self.value.combine("onnx::Expand", Val::list(&Vec::from_iter(self.labels.iter().map(size))));
        }
    }

    /// The product with another operand, summed over the labels that both have and that are not needed.
    fn times(mut self, mut other: Self, is_needed: impl Fn(Label) -> bool) -> Result<Self> {
        let (shared, rows): (Vec<_>, Vec<_>) = self.labels.iter().partition(|&&label| other.has(label));
        let (batch, depth): (Vec<_>, Vec<_>) = shared.into_iter().partition(|&label| is_needed(label));
        let columns: Vec<_> = other.labels.iter().copied().filter(|&label| !self.has(label)).collect();
        let labels = [&batch[..], &rows, &columns].concat();
        if depth.is_empty() {
            let aligned = |operand: &Self| {
                let missing = (0..).zip(&labels).filter(|(_, label)| !operand.has(**label));
                operand.arranged(&labels).unsqueeze(&Vec::from_iter(missing.map(|(axis, _)| axis)))
            };
            return Ok(Self { value: aligned(&self) * aligned(&other), labels });
        }

        self.broadcast(&depth, &other);
        other.broadcast(&depth, &self);
        let matrices = |operand: &Self, rows: &[Label], columns: &[Label]| {
            let arranged = operand.arranged(&[&batch[..], rows, columns].concat());
            if rows.len() == 1 && columns.len() == 1 {
                return arranged;
            }
            arranged.reshape_to(&[operand.sizes(&batch), vec![operand.volume(rows), operand.volume(columns)]].concat())
        };
        let mut value = product(matrices(&self, &rows, &depth), matrices(&other, &depth, &columns))?;
        if rows.len() != 1 || columns.len() != 1 {
            let front = value.shape().slice(0, 0, batch.len() as i64, 1);
            value = value.reshape_to(&[vec![front], self.sizes(&rows), other.sizes(&columns)].concat());
        }
        Ok(Self { value, labels })
    }
}

/// The labels of the result. Without a term for it, they are the ellipsis and then the letters that come once, sorted.
fn result_labels(term: Option<&str>, operands: &[Operand<'_>]) -> Result<Vec<Label>> {
    let mut all: Vec<_> = operands.iter().flat_map(|operand| operand.labels.clone()).collect();
    all.sort_unstable();
    let Some(term) = term else {
        let is_kept = |same: &&[Label]| same.len() == 1 || matches!(same[0], Label::Broadcast(_));
        return Ok(all.chunk_by(PartialEq::eq).filter(is_kept).map(|same| same[0]).collect());
    };
    let covered = if let Some(Label::Broadcast(first)) = all.first() { -first } else { 0 };
    let result = labels(term, |_| Ok(covered))?;
    let is_sound =
        result.iter().enumerate().all(|(axis, label)| all.contains(label) && !result[..axis].contains(label));
    ensure!(is_sound, "each letter of the result {term:?} must come once, and be in an operand");
    Ok(result)
}

fn einsum<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let equation = node.text("equation").ok_or_else(|| Error::new("it has no equation"))?.replace(' ', "");
    let (terms, result) =
        equation.split_once("->").map_or((equation.as_str(), None), |(left, right)| (left, Some(right)));
    let inputs = node.inputs()?;
    ensure!(terms.split(',').count() == inputs.len(), "the equation {equation:?} does not fit {} inputs", inputs.len());
    let mut operands = Vec::new();
    for (term, value) in terms.split(',').zip(inputs) {
        let rank = value.rank()?;
        let labels = labels(term, |letters| Ok(rank - letters))?;
        ensure!(labels.len() as i64 == rank, "the term {term:?} does not fit an input of {rank} dimensions");
        operands.push(Operand { value, labels });
    }
    let result = result_labels(result, &operands)?;

    operands.reverse();
    let Some(mut joined) = operands.pop().map(Operand::without_repeats) else { fail!("it has no input") };
    while let Some(next) = operands.pop().map(Operand::without_repeats) {
        let is_needed = |label: Label| result.contains(&label) || operands.iter().any(|later| later.has(label));
        let left = joined.summed(|label| is_needed(label) || next.has(label));
        let right = next.summed(|label| is_needed(label) || left.has(label));
        joined = left.times(right, is_needed)?;
    }
    Ok(joined.summed(|label| result.contains(&label)).arranged(&result))
}
