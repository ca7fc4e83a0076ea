//! Finds the axes of the inputs whose sizes can stay free, and gives them symbols.

use std::collections::HashMap;

use demitasse_ir::{Graph, ValueId};
use demitasse_runtime::{Fact, Result};
use demitasse_tensor::{Dim, Dims};

/// An input, and one of its axes.
type Axis = (ValueId, usize);

/// Axes that share one symbol.
#[derive(Clone)]
pub(super) struct FreeSize {
    symbol: Dim,
    axes: Vec<Axis>,
}

pub(super) struct Sizes<'a> {
    /// Its facts hold the weights, and the shape of an example for each input.
    graph: &'a Graph,
    inputs: &'a [ValueId],
    declared: &'a HashMap<ValueId, Fact>,
    /// The facts of all values, for the examples.
    example: Vec<Fact>,
}

/// Gathers the axes that have the same key, in the order in which the keys first appear.
fn group_by<K: PartialEq>(axes: impl IntoIterator<Item = Axis>, key: impl Fn(Axis) -> K) -> Vec<Vec<Axis>> {
    let mut groups: Vec<Vec<Axis>> = Vec::new();
    for axis in axes {
        match groups.iter_mut().find(|group| key(group[0]) == key(axis)) {
            Some(group) => group.push(axis),
            None => groups.push(vec![axis]),
        }
    }
    groups
}

impl<'a> Sizes<'a> {
    pub fn new(graph: &'a Graph, inputs: &'a [ValueId], declared: &'a HashMap<ValueId, Fact>) -> Result<Self> {
        let mut example = graph.facts.clone();
        graph.infer(&mut example)?;
        Ok(Self { graph, inputs, declared, example })
    }

    fn example_size(&self, (input, axis): Axis) -> Dim {
        self.graph.facts[input].dims.as_ref().map_or(Dim::UNKNOWN, |dims| dims[axis])
    }

    fn declared_size(&self, (input, axis): Axis) -> Option<Dim> {
        self.declared.get(&input)?.dims.as_ref()?.get(axis).copied()
    }

    fn declared_symbol(&self, axis: Axis) -> Option<Dim> {
        self.declared_size(axis).filter(|size| size.is_symbolic())
    }

    /// The sizes that the source declares free, and those of which it says nothing and that the net lets vary.
    ///
    /// With `tries_fixed`, a size that the source declares as a number counts as one of which it says nothing.
    pub fn free(&self, tries_fixed: bool) -> Vec<FreeSize> {
        let rank = |input: ValueId| self.graph.facts[input].dims.as_ref().map_or(0, |dims| dims.len());
        let axes = self.inputs.iter().flat_map(|&input| (0..rank(input)).map(move |axis| (input, axis)));
        let is_declared_free = |&axis: &Axis| self.declared_size(axis).is_some_and(|size| size.known().is_none());
        let (declared, mut undeclared): (Vec<_>, Vec<_>) = axes.partition(is_declared_free);
        undeclared.retain(|&axis| tries_fixed || self.declared_size(axis).is_none());

        let mut groups = group_by(declared, |axis| self.declared_symbol(axis).ok_or(axis));
        groups.extend(self.varying(undeclared));
        groups.sort_by_key(|group| (self.inputs.iter().position(|&input| input == group[0].0), group[0].1));
        let mut free: Vec<FreeSize> = Vec::new();
        for axes in groups {
            let symbol = self.declared_symbol(axes[0]).unwrap_or_else(|| self.new_symbol(axes[0], &free));
            free.push(FreeSize { symbol, axes });
        }
        free
    }

    /// Those of the axes that the net takes at another size, each alone or together with others.
    fn varying(&self, mut axes: Vec<Axis>) -> Vec<Vec<Axis>> {
        // Doubling an empty axis would prove nothing.
        axes.retain(|&axis| self.example_size(axis) != 0);
        // The batch is the first axis, wherever that has the first input's size.
        let batch = axes.iter().find(|axis| axis.1 == 0).map(|&axis| self.example_size(axis));
        let is_batch = |axis: Axis| axis.1 == 0 && Some(self.example_size(axis)) == batch;
        let candidates = group_by(axes, |axis| if is_batch(axis) { None } else { Some(axis) });
        let (mut groups, bound): (Vec<_>, Vec<_>) = candidates.into_iter().partition(|group| self.can_double(group));
        // Two images that are added can only grow together.
        let alike = group_by(bound.into_iter().flatten(), |axis| (axis.1, self.example_size(axis)));
        groups.extend(alike.into_iter().filter(|group| group.len() > 1 && self.can_double(group)));
        groups
    }

    fn can_double(&self, axes: &[Axis]) -> bool {
        let mut facts = self.source_facts(axes.iter().map(|&axis| (axis, self.example_size(axis) * Dim::from(2))));
        self.graph.infer(&mut facts).is_ok()
    }

    /// `N` for a first axis and `D1`, `D2`, ... for the others, with a number after a name that is taken.
    fn new_symbol(&self, (_, axis): Axis, earlier: &[FreeSize]) -> Dim {
        let is_taken = |symbol: Dim| {
            let mut declared = self.declared.values().flat_map(|fact| &fact.dims);
            declared.any(|dims| dims.contains(&symbol)) || earlier.iter().any(|size| size.symbol == symbol)
        };
        let stem = if axis == 0 { "N".to_owned() } else { format!("D{axis}") };
        let mut symbol = Dim::symbol(&stem);
        let mut number = 1;
        while is_taken(symbol) {
            number += 1;
            symbol = Dim::symbol(&format!("{stem}_{number}"));
        }
        symbol
    }

    /// The facts of the sources, with other sizes for some axes.
    fn source_facts(&self, sizes: impl Iterator<Item = (Axis, Dim)>) -> Vec<Fact> {
        let mut facts = self.graph.facts.clone();
        for ((input, axis), size) in sizes {
            if let Some(dims) = &mut facts[input].dims {
                dims[axis] = size;
            }
        }
        facts
    }

    /// The simplified graph for inputs whose free axes are symbols.
    pub fn graph_with(&self, free: &[FreeSize]) -> Result<Graph> {
        let mut graph = self.graph.clone();
        graph.facts = self.source_facts(free.iter().flat_map(|size| size.axes.iter().map(|&axis| (axis, size.symbol))));
        graph.simplify()?;
        // Types and ranks do not change with sizes, so the example supplies those that the symbols hid.
        for (fact, example) in graph.facts.iter_mut().zip(&self.example) {
            fact.dtype = fact.dtype.or(example.dtype);
            fact.quantization = fact.quantization.or(example.quantization);
            if let (None, Some(dims)) = (&fact.dims, &example.dims) {
                fact.dims = Some(Dims::from_elem(Dim::UNKNOWN, dims.len()));
            }
        }
        Ok(graph)
    }
}
