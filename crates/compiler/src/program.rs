//! A graph with one set of weights, rewritten and cut into regions.

use std::collections::HashMap;
use std::sync::Arc;

use demitasse_ir::{Block, Graph, Loop, NodeId, Pinned, Unpack, ValueId};
use demitasse_kernels::{Precision, WeightStore};
use demitasse_ops::registry;
use demitasse_runtime::{Fact, Result, Value, Workspace, device, fail, guarded, interrupt, truth};
use demitasse_tensor::{Bool, Device, Tensor};
use parking_lot::Mutex;

use crate::backend::{Backend, Run, Timing};
use crate::cpu::{PackedWeight, pack_layers};
use crate::outline::{RegionOutline, StepOutline};
use crate::partition::{Region, Runner, partition};
use crate::scanned::Scanned;
use crate::stages::Stages;
use crate::workspace::Scratchpad;
use crate::{rewrite, torch};

/// What all the programs of one model run on.
pub(crate) struct Target {
    pub backend: Box<dyn Backend>,
    pub device: Device,
    pub precision: Precision,
    pub pinned: Pinned,
    /// The workspace that holds the pinned blobs, if there are any. Runs must then take turns.
    pub shared_workspace: Option<Workspace>,
}

enum Work {
    Backend(Stages),
    Workspace,
    Branch(Vec<Regions>),
    Loop(Regions),
}

/// The regions of one block.
struct Regions(Vec<(Region, Work)>);

impl Regions {
    fn new(graph: &Graph, block: &Block, backend: &dyn Backend) -> Result<Self> {
        let with_work = |region: Region| {
            let blocks = &graph[region.nodes[0]].blocks;
            let inner = |block: &Block| Self::new(graph, block, backend);
            let work = match region.runner {
                Runner::Backend => Work::Backend(Stages::new(graph, &region, backend)?),
                Runner::Workspace => Work::Workspace,
                Runner::Branch => Work::Branch(blocks.iter().map(inner).collect::<Result<_>>()?),
                Runner::Loop => Work::Loop(inner(&blocks[0])?),
            };
            Ok((region, work))
        };
        partition(graph, block).into_iter().map(with_work).collect::<Result<_>>().map(Self)
    }
}

/// The memory that one run uses, and leaves for the next.
#[derive(Default)]
struct Context {
    buffers: Vec<Value>,
    scratchpad: Option<Scratchpad>,
}

pub(crate) struct Program {
    /// Its facts hold the weights, and all that follows from them and from the declared inputs.
    pub graph: Graph,
    target: Arc<Target>,
    regions: Regions,
    /// The contexts that no run is using.
    idle: Mutex<Vec<Context>>,
}

impl Program {
    /// Compiles a graph whose facts hold the weights. `on_packed` gets each weight that it keeps only in a packed form.
    pub fn new(mut graph: Graph, target: Arc<Target>, on_packed: &mut dyn FnMut(ValueId, Unpack)) -> Result<Self> {
        if target.device.is_gpu() {
            torch::claim_layers(&mut graph, &target.pinned);
        }
        rewrite::optimize(&mut graph, target.device)?;
        graph.release_packed(on_packed);
        if target.device.is_cpu() {
            let mut on_packed = |source, weight: PackedWeight| on_packed(source, Arc::new(move || weight.unpack()));
            guarded(|| pack_layers(&mut graph, &WeightStore::new(target.precision), &mut on_packed))?;
        }
        let regions = Regions::new(&graph, &graph.body, &*target.backend)?;
        Ok(Self { graph, target, regions, idle: Mutex::default() })
    }

    /// The facts of all values, given those of some sources.
    pub fn facts_for(&self, sources: impl IntoIterator<Item = (ValueId, Fact)>) -> Result<Vec<Fact>> {
        let mut facts = self.graph.facts.clone();
        sources.into_iter().for_each(|(source, fact)| facts[source] = fact);
        self.graph.infer(&mut facts)?;
        Ok(facts)
    }

    /// Computes the graph's outputs from its sources that are not constants. An output that is pinned is left empty.
    pub fn run(&self, values: HashMap<ValueId, Value>, timings: Option<&mut Vec<Timing>>) -> Result<Vec<Value>> {
        let mut context = self.idle.lock().pop().unwrap_or_default();
        let run = Run { buffers: &mut context.buffers, timings };
        let mut execution = Execution { program: self, values, run, scratchpad: &mut context.scratchpad };
        let result = execution.regions(&self.regions);
        let outputs = self.graph.body.outputs.iter().map(|&output| execution.value(output)).collect();
        self.idle.lock().push(context);
        result.map(|()| outputs)
    }

    /// The regions and their steps, given the facts of all values.
    pub fn outline(&self, facts: &[Fact]) -> Result<Vec<RegionOutline>> {
        self.outline_regions(&self.regions, facts)
    }

    fn outline_regions(&self, regions: &Regions, facts: &[Fact]) -> Result<Vec<RegionOutline>> {
        let backend = &*self.target.backend;
        let mut outlines = Vec::new();
        for (region, work) in &regions.0 {
            let operator = |&node: &NodeId| StepOutline::new("operator", [&*self.graph[node].operator]);
            let mut outline = RegionOutline {
                backend: "workspace",
                steps: region.nodes.iter().map(operator).collect(),
                sides: vec![],
            };
            match work {
                Work::Workspace => {}
                Work::Backend(stages) => {
                    outline.backend = backend.name();
                    // A side that these inputs do not take may fail for them. It is then planned in the run.
                    let unknown = || stages.outline(&self.graph, backend, &self.graph.facts);
                    outline.steps = stages.outline(&self.graph, backend, facts).or_else(|_| unknown())?;
                }
                Work::Branch(sides) => {
                    outline.backend = "branch";
                    outline.sides =
                        sides.iter().map(|side| self.outline_regions(side, facts)).collect::<Result<_>>()?;
                }
                Work::Loop(body) => {
                    outline.backend = "loop";
                    outline.sides = vec![self.outline_regions(body, facts)?];
                }
            }
            outlines.push(outline);
        }
        Ok(outlines)
    }
}

/// One run of a program.
struct Execution<'a> {
    program: &'a Program,
    /// The values that later regions read.
    values: HashMap<ValueId, Value>,
    run: Run<'a>,
    scratchpad: &'a mut Option<Scratchpad>,
}

fn lookup(graph: &Graph, values: &HashMap<ValueId, Value>, id: ValueId) -> Value {
    values.get(&id).cloned().or_else(|| graph.facts[id].to_value()).unwrap_or_default()
}

impl Execution<'_> {
    fn value(&self, id: ValueId) -> Value {
        lookup(&self.program.graph, &self.values, id)
    }

    fn regions(&mut self, regions: &Regions) -> Result<()> {
        let Program { graph, target, .. } = self.program;
        for (region, work) in &regions.0 {
            match work {
                Work::Backend(stages) => {
                    let inputs = region.inputs.iter().map(|&input| self.value(input)).collect();
                    let outputs = stages.run(graph, &*target.backend, inputs, &mut self.run)?;
                    self.values.extend(region.outputs.iter().copied().zip(outputs));
                }
                Work::Workspace => region.nodes.iter().try_for_each(|&node| self.workspace_node(node))?,
                Work::Branch(sides) => self.branch(region.nodes[0], sides)?,
                Work::Loop(body) => {
                    self.run_loop(region, body).map_err(|error| graph[region.nodes[0]].operator.blame(error))?;
                }
            }
            region.last_reads.iter().for_each(|value| drop(self.values.remove(value)));
        }
        Ok(())
    }

    fn workspace_node(&mut self, id: NodeId) -> Result<()> {
        interrupt::current().check()?;
        let Program { graph, target, .. } = self.program;
        if target.device.is_gpu() {
            device::announce_fallback(graph[id].kind())?;
        }
        let start = self.run.start_timing();
        let workspace = || target.shared_workspace.clone().unwrap_or_else(|| Workspace::new(registry()));
        let scratchpad = self.scratchpad.get_or_insert_with(|| Scratchpad::new(workspace()));
        for (output, value) in scratchpad.run(graph, &target.pinned, id, |input| lookup(graph, &self.values, input))? {
            self.values.insert(output, device::moved(&value, target.device)?);
        }
        self.run.end_timing(start, 0, || StepOutline::new("operator", [&*graph[id].operator]));
        Ok(())
    }

    fn branch(&mut self, id: NodeId, sides: &[Regions]) -> Result<()> {
        let node = &self.program.graph[id];
        let condition = self.value(node.inputs[0]);
        let holds = condition.tensor("the condition").and_then(|tensor| truth(tensor, "of an If"));
        let side = usize::from(!holds.map_err(|error| node.operator.blame(error))?);
        self.regions(&sides[side])?;
        for (&output, &result) in node.outputs.iter().zip(&node.blocks[side].outputs) {
            self.values.insert(output, self.value(result));
        }
        Ok(())
    }

    fn run_loop(&mut self, region: &Region, body: &Regions) -> Result<()> {
        let Program { graph, target, .. } = self.program;
        let node = &graph[region.nodes[0]];
        let Some(parts) = node.as_loop() else { fail!("the loop is malformed") };
        let (carried, scanned) = self.passes(&parts, body)?;
        let (last_outputs, scanned_outputs) = node.outputs.split_at(carried.len());
        self.values.extend(last_outputs.iter().copied().zip(carried));
        for (&output, rows) in scanned_outputs.iter().zip(scanned) {
            let value = rows.finish(|| Ok(self.infer(region)?.swap_remove(output)))?;
            self.values.insert(output, device::moved(&value, target.device)?);
        }
        Ok(())
    }

    /// Runs a loop's body until it ends, and returns the last carried values and the scanned ones.
    fn passes(&mut self, parts: &Loop<'_>, body: &Regions) -> Result<(Vec<Value>, Vec<Scanned>)> {
        let limit = self.value(parts.limit).tensor("the trip count")?.to(Device::Cpu)?.to_vec::<i64>()?;
        let mut condition = self.value(parts.first_condition);
        let mut carried: Vec<_> = parts.first_carried.iter().map(|&value| self.value(value)).collect();
        let mut scanned: Vec<_> = parts.scanned.iter().map(|_| Scanned::default()).collect();
        self.values.insert(parts.condition, Tensor::scalar(Bool::from(true)).into());
        let interrupt = interrupt::current();
        for pass in 0..limit[0] {
            interrupt.check()?;
            if !truth(condition.tensor("the condition")?, "of a Loop")? {
                break;
            }
            self.values.insert(parts.pass, Tensor::scalar(pass).into());
            self.values.extend(parts.carried.iter().copied().zip(carried));
            self.regions(body)?;
            condition = self.value(parts.next_condition);
            carried = parts.next_carried.iter().map(|&value| self.value(value)).collect();
            for (rows, &value) in scanned.iter_mut().zip(parts.scanned) {
                rows.push(&self.value(value), &self.program.graph.names[value])?;
            }
        }
        Ok((carried, scanned))
    }

    /// The facts of all values, with those of a region's outputs inferred from what its inputs hold now.
    fn infer(&self, region: &Region) -> Result<Vec<Fact>> {
        let graph = &self.program.graph;
        let mut facts = graph.facts.clone();
        for &input in region.inputs.iter().filter(|&&input| graph.facts[input].container.is_none()) {
            facts[input] = Fact::like_value(&self.value(input));
        }
        region.nodes.iter().try_for_each(|&node| graph.infer_node(&graph[node], &mut facts))?;
        Ok(facts)
    }
}
