//! ONNX export: finds which input sizes can stay free, and joins the operators' ONNX forms.

mod file;
mod forms;
mod lowered;

use std::collections::HashMap;

use demitasse_ir::{Graph, ValueId};
use demitasse_runtime::{ErrorKind, Fact, Result};
use demitasse_tensor::{Dim, Dims};

pub use self::lowered::{Lowered, Terminal};

/// Axes of the inputs that share one symbol, each as an input and its axis.
type FreeAxes = Vec<(ValueId, usize)>;

/// The ONNX nodes that compute a graph's outputs, which get the names `outputs`.
///
/// The graph's facts hold the weights, and the shape of an example for each input. The batch size and the sizes of
/// images stay free, unless the net fails at other sizes or an operator's form needs them as numbers. A free size keeps
/// the symbol that it has in `declared`.
pub fn lower_graph(
    mut graph: Graph,
    inputs: &[ValueId],
    declared: &HashMap<ValueId, Fact>,
    outputs: &[String],
) -> Result<Lowered> {
    graph.forget_effects();
    graph.prune();
    let export = Export { graph, inputs, declared };
    let example = export.facts_with(&[], |_, _, size| size)?;
    let mut free = export.candidates();
    for axes in &mut free {
        if export.facts_with(std::slice::from_ref(axes), |_, _, size| size * Dim::from(2)).is_err() {
            axes.clear();
        }
    }
    // The batch stays the first group even if it is fixed, so that the other symbols keep their numbers.
    let without_batch = [&[Vec::new()], &free[1..]].concat();
    for free in [&free[..], &without_batch, &free[..1]] {
        match export.with_symbols(free, &example).and_then(|graph| forms::join(&graph, inputs, outputs)) {
            Err(error) if error.kind() != ErrorKind::Interrupted => {}
            result => return result,
        }
    }
    forms::join(&export.with_symbols(&[], &example)?, inputs, outputs)
}

struct Export<'a> {
    graph: Graph,
    inputs: &'a [ValueId],
    declared: &'a HashMap<ValueId, Fact>,
}

impl Export<'_> {
    /// The batch, which is the first axis wherever it has the first input's size, and then each other axis that belongs
    /// to an image or has a name.
    fn candidates(&self) -> Vec<FreeAxes> {
        let dims = |input: ValueId| self.graph.facts[input].dims.as_deref().unwrap_or_default();
        let batch = self.inputs.iter().find_map(|&input| dims(input).first());
        let batched = self.inputs.iter().filter(|&&input| batch.is_some() && dims(input).first() == batch);
        let mut groups: Vec<FreeAxes> = vec![batched.map(|&input| (input, 0)).collect()];
        for &input in self.inputs {
            for axis in 1..dims(input).len() {
                let symbol = self.declared_symbol((input, axis));
                let has_symbol = |axes: &&mut FreeAxes| symbol.is_some() && self.declared_symbol(axes[0]) == symbol;
                if let Some(axes) = groups[1..].iter_mut().find(has_symbol) {
                    axes.push((input, axis));
                } else if symbol.is_some() || dims(input).len() >= 3 {
                    groups.push(vec![(input, axis)]);
                }
            }
        }
        groups
    }

    fn declared_symbol(&self, (input, axis): (ValueId, usize)) -> Option<Dim> {
        let size = *self.declared.get(&input)?.dims.as_ref()?.get(axis)?;
        size.is_symbolic().then_some(size)
    }

    /// The symbol of a free axis: its own, or else `N` for the batch and `D1`, `D2`, ... for the other groups.
    fn symbol(&self, group: usize, axis: (ValueId, usize)) -> Dim {
        self.declared_symbol(axis).unwrap_or_else(|| {
            let is_taken =
                |symbol: Dim| self.declared.values().flat_map(|fact| &fact.dims).any(|d| d.contains(&symbol));
            let mut name = if group == 0 { "N".to_owned() } else { format!("D{group}") };
            while is_taken(Dim::symbol(&name)) {
                name.push('_');
            }
            Dim::symbol(&name)
        })
    }

    /// The facts of the sources, after `change` has given each axis of each group another size.
    fn source_facts(&self, groups: &[FreeAxes], change: impl Fn(usize, (ValueId, usize), Dim) -> Dim) -> Vec<Fact> {
        let mut facts = self.graph.facts.clone();
        for (group, axes) in groups.iter().enumerate() {
            for &(input, axis) in axes {
                if let Some(dims) = &mut facts[input].dims {
                    dims[axis] = change(group, (input, axis), dims[axis]);
                }
            }
        }
        facts
    }

    /// The facts of all values, after such a change.
    fn facts_with(
        &self,
        groups: &[FreeAxes],
        change: impl Fn(usize, (ValueId, usize), Dim) -> Dim,
    ) -> Result<Vec<Fact>> {
        let mut facts = self.source_facts(groups, change);
        self.graph.infer(&mut facts)?;
        Ok(facts)
    }

    /// The simplified graph for inputs whose free axes are symbols.
    fn with_symbols(&self, free: &[FreeAxes], example: &[Fact]) -> Result<Graph> {
        let mut graph = self.graph.clone();
        graph.facts = self.source_facts(free, |group, axis, _| self.symbol(group, axis));
        graph.simplify()?;
        // Types and ranks do not change with sizes, so the example supplies those that the symbols hid.
        for (fact, example) in graph.facts.iter_mut().zip(example) {
            fact.dtype = fact.dtype.or(example.dtype);
            fact.quantization = fact.quantization.or(example.quantization);
            if let (None, Some(dims)) = (&fact.dims, &example.dims) {
                fact.dims = Some(Dims::from_elem(Dim::UNKNOWN, dims.len()));
            }
        }
        Ok(graph)
    }
}
