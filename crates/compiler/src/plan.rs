//! A net, compiled for one shape of input.

use std::collections::HashMap;
use std::sync::Arc;

use demitasse_kernels::PackedConv;
use demitasse_runtime::{Result, Value};
use demitasse_tensor::Shape;
use demitasse_tensor::sharing::{Version, version};
use parking_lot::Mutex;

use crate::graph::{Action, Conv, Graph, Step};
use crate::memory::Place;
use crate::route::Run;
use crate::{chain, fuse, memory, route};

/// Where a value's buffer is during a run.
#[derive(Clone)]
pub(crate) enum Home {
    Arena(usize),
    /// It is the input at this position.
    Input(usize),
    /// A constant, or a value that nothing writes.
    Fixed(Value),
}

/// All that a run needs to know of a value.
pub(crate) struct Operand {
    pub home: Home,
    pub place: Place,
    /// Its shape, if that is known.
    pub shape: Option<Shape>,
}

pub(crate) struct Plan {
    /// Each step, with the copies that it makes if it is a route.
    pub steps: Vec<(Step, Vec<Run>)>,
    pub operands: Vec<Operand>,
    pub outputs: Vec<usize>,
    pub buffers: usize,
}

impl Plan {
    pub fn new(mut graph: Graph, packings: &Packings) -> Result<Self> {
        route::compose(&mut graph);
        graph.remove_dead_steps();
        fuse::fuse(&mut graph);
        packings.pack_all(&mut graph)?;
        chain::join(&mut graph);
        let places = memory::place(&mut graph);

        let mut copies = Vec::new();
        for mut step in std::mem::take(&mut graph.steps) {
            let mut runs = Vec::new();
            match &mut step.action {
                Action::Pointwise(tail) => tail.complete(graph.channels(step.outputs[0])),
                Action::Route(route) => {
                    let moved = |place: Place, by| Place { offset: place.offset + by, ..place };
                    runs = route.runs();
                    runs.retain(|run| {
                        run.step != 1
                            || moved(places[step.inputs[run.input]], run.from) != moved(places[step.outputs[0]], run.to)
                    });
                    if runs.is_empty() {
                        continue;
                    }
                }
                _ => {}
            }
            graph.steps.push(step);
            copies.push(runs);
        }

        let (homes, buffers) = memory::assign_buffers(&graph, &places);
        let operand = |(id, place): (usize, Place)| Operand {
            home: match (homes[place.root], graph.inputs.iter().position(|&input| input == place.root)) {
                (Some(buffer), _) => Home::Arena(buffer),
                (_, Some(input)) => Home::Input(input),
                _ => Home::Fixed(graph.values[place.root].to_value().unwrap_or_default()),
            },
            place,
            shape: graph.shape(id).map(Shape::from),
        };
        let operands = places.iter().copied().enumerate().map(operand).collect();
        Ok(Self { steps: graph.steps.into_iter().zip(copies).collect(), operands, outputs: graph.outputs, buffers })
    }
}

/// The packed weights of each convolution, which plans share. Images of other sizes may want another algorithm.
#[derive(Default)]
pub(crate) struct Packings(Mutex<HashMap<usize, Vec<Packing>>>);

struct Packing {
    version: Option<Version>,
    scale: Option<Vec<f32>>,
    packed: Arc<PackedConv>,
}

impl Packings {
    fn pack_all(&self, graph: &mut Graph) -> Result<()> {
        for position in 0..graph.steps.len() {
            let batch = graph.batch(&graph.steps[position]);
            if let Step { action: Action::Conv(conv, tail), operators, .. } = &mut graph.steps[position] {
                conv.packed = Some(self.get(Arc::as_ptr(&operators[0]).addr(), conv, batch, tail.scale.take())?);
            }
        }
        Ok(())
    }

    fn get(&self, key: usize, conv: &Conv, batch: usize, scale: Option<Vec<f32>>) -> Result<Arc<PackedConv>> {
        let (version, mut all) = (version(&conv.weights), self.0.lock());
        let known = all.entry(key).or_default();
        known.retain(|old| version.is_some() && (old.version, &old.scale) == (version, &scale));
        if let Some(old) = known.iter().find(|old| old.packed.fits(conv.filter, &conv.window, batch)) {
            return Ok(old.packed.clone());
        }
        let pack = if conv.transposed { PackedConv::transposed } else { PackedConv::new };
        let packed = Arc::new(pack(conv.filter, &conv.window, batch, conv.weights.as_slice()?, scale.as_deref()));
        known.push(Packing { version, scale, packed: packed.clone() });
        Ok(packed)
    }
}
