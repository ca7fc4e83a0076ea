//! The record of the operators that have run, and the walk back over it.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use demitasse_runtime::{Error, Grad, OperatorDef, Result, Value, ensure, interrupt};
use demitasse_tensor::{Tensor, sharing};
use parking_lot::Mutex;

use crate::function::{Function, cached, define};
use crate::promotion::working_type;
use crate::{Variable, aliasing};

thread_local! {
    static RECORDING: Cell<bool> = const { Cell::new(true) };
}

/// Whether this thread records operators for their gradients.
#[inline]
pub(crate) fn is_recording() -> bool {
    RECORDING.get()
}

/// Starts or stops recording on this thread, and returns the old setting.
pub fn set_recording(recording: bool) -> bool {
    RECORDING.replace(recording)
}

/// An output of a recorded operator.
#[derive(Clone)]
pub(crate) struct Output(Arc<TapeNode>, usize);

/// Where the gradient of an input goes.
#[derive(Clone)]
pub(crate) enum Edge {
    Leaf(Variable),
    Computed(Output),
}

/// A value that a gradient may need.
pub(crate) struct Saved {
    value: Value,
    /// The tensor that the value came from, and its count of writes then. A higher count means a change in place.
    origin: Option<(Tensor, u64)>,
}

impl Saved {
    /// Saves a value. Writes by other frameworks cannot be noticed, so memory that they can reach is copied.
    pub fn new(value: Value) -> Result<Self> {
        let Value::Tensor(tensor) = value else { return Ok(Self::private(value)) };
        let is_at_risk = sharing::is_exposed(&tensor) && !sharing::is_read_only(&tensor);
        let value = if is_at_risk { tensor.deep_copy()? } else { tensor.clone() }.into();
        let writes = sharing::write_count(&tensor);
        Ok(Self { value, origin: Some((tensor, writes)) })
    }

    /// Saves a value that nothing else holds, and so needs no watching.
    pub fn private(value: impl Into<Value>) -> Self {
        Self { value: value.into(), origin: None }
    }

    fn is_intact(&self) -> bool {
        self.origin.as_ref().is_none_or(|(tensor, writes)| sharing::write_count(tensor) == *writes)
    }
}

/// How a node turns the gradients of its outputs into those of its inputs.
enum Rule {
    Declared(Run),
    /// A function that the caller gave, for one input and one output.
    Given(Box<dyn Fn(Tensor) -> Result<Tensor> + Send + Sync>),
}

/// One run of an operator.
struct Run {
    function: Function,
    /// The inputs and then the outputs, until a backward pass frees them.
    saved: Mutex<Option<Arc<[Saved]>>>,
}

/// One step of the tape.
pub(crate) struct TapeNode {
    /// Later nodes have higher numbers, so counting down visits each node after all that read it.
    number: u64,
    rule: Rule,
    edges: Vec<Option<Edge>>,
}

impl TapeNode {
    pub fn new(function: &Function, edges: Vec<Option<Edge>>, saved: Arc<[Saved]>) -> Arc<Self> {
        Self::numbered(Rule::Declared(Run { function: function.clone(), saved: Mutex::new(Some(saved)) }), edges)
    }

    fn numbered(rule: Rule, edges: Vec<Option<Edge>>) -> Arc<Self> {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        let number = NEXT_NUMBER.fetch_add(1, Relaxed);
        Arc::new(Self { number, rule, edges })
    }

    pub fn output(self: &Arc<Self>, position: usize) -> Output {
        Output(self.clone(), position)
    }

    fn output_count(&self) -> usize {
        if let Rule::Declared(run) = &self.rule { run.function.0.definition().output.len() } else { 1 }
    }

    fn backward(&self, output_grads: Vec<Option<Tensor>>, retain: bool) -> Result<Vec<Option<Tensor>>> {
        match &self.rule {
            Rule::Declared(run) => run.backward(&self.edges, output_grads, retain),
            Rule::Given(rule) => {
                let apply = |grad| Ok(sharing::snapshot(&rule(sharing::snapshot(&grad)?)?)?);
                output_grads.into_iter().map(|grad| grad.map(apply).transpose()).collect()
            }
        }
    }
}

impl Run {
    /// Runs the operator's declared gradient, and returns the gradient of each input that has an edge.
    fn backward(
        &self,
        edges: &[Option<Edge>],
        output_grads: Vec<Option<Tensor>>,
        retain: bool,
    ) -> Result<Vec<Option<Tensor>>> {
        let definition = self.function.0.definition();
        let saved = self.saved.lock().clone();
        let saved = saved.ok_or_else(|| {
            Error::new(format!("an earlier backward pass has freed what {} saved", definition.kind()))
                .help("pass retain_graph=True to the earlier one")
        })?;
        // A node of a view holds no values, so it can serve any number of passes.
        if !retain && saved.iter().any(|saved| saved.origin.is_some()) {
            *self.saved.lock() = None;
        }
        let forward: HashMap<_, _> = definition.input.iter().chain(&definition.output).zip(&*saved).collect();
        let mut blobs = HashMap::new();
        let mut grads = Vec::new();
        for (name, grad) in definition.output.iter().zip(output_grads) {
            let grad_name = format!("{name}_grad");
            grads.push(if grad.is_some() { Grad::Dense(grad_name.clone()) } else { Grad::None });
            if let Some(grad) = grad {
                blobs.insert(grad_name, Value::from(grad.cast(forward[name].value.tensor(name)?.dtype())?));
            }
        }
        let (mut operators, mut input_grads) = self.function.0.declaration().differentiate(definition, &grads)?;
        for ((grad, edge), input) in input_grads.iter_mut().zip(edges).zip(&definition.input) {
            *grad = match std::mem::take(grad) {
                _ if edge.is_none() => Grad::None,
                Grad::Sparse { indices, values } => {
                    let dense = format!("{input}_dense_grad");
                    operators.push(OperatorDef::new("SparseToDense", [&indices, &values, input], [&dense]));
                    Grad::Dense(dense)
                }
                other => other,
            };
        }

        let read = |blobs: &HashMap<String, Value>, name: &String| match (blobs.get(name), forward.get(name)) {
            (Some(value), _) => Ok(value.clone()),
            (_, Some(saved)) if saved.is_intact() => Ok(saved.value.clone()),
            (_, Some(Saved { value, .. })) => {
                let kind = definition.kind();
                Err(Error::new(format!("the gradient of {kind} needs its {name}, {value}, which was changed in place"))
                    .help("change a clone instead, or call backward first"))
            }
            _ => Err(Error::new(format!("the gradient of {} reads the unknown blob {name:?}", definition.kind()))),
        };
        for operator in needed(operators, &input_grads) {
            let inputs = operator.input.iter().map(|name| read(&blobs, name)).collect::<Result<Vec<_>>>()?;
            let names = operator.output.clone();
            blobs.extend(names.into_iter().zip(Function::new(operator)?.evaluate(&inputs)?));
        }
        let fetch = |(grad, input): (&Grad, &String)| match (grad, forward[input].value.as_tensor()) {
            (Grad::Dense(name), Some(input)) => {
                Ok(Some(sharing::snapshot(&read(&blobs, name)?.tensor(name)?.to(input.device())?)?))
            }
            _ => Ok(None),
        };
        input_grads.iter().zip(&definition.input).map(fetch).collect()
    }
}

impl Drop for TapeNode {
    /// Drops the earlier nodes in a loop, since recursion would overflow the stack on a long tape.
    fn drop(&mut self) {
        let mut edges = std::mem::take(&mut self.edges);
        while let Some(edge) = edges.pop() {
            if let Some(Edge::Computed(Output(node, _))) = edge
                && let Some(mut node) = Arc::into_inner(node)
            {
                edges.append(&mut node.edges);
            }
        }
    }
}

/// The operators that the wanted gradients depend on.
fn needed(mut operators: Vec<OperatorDef>, grads: &[Grad]) -> Vec<OperatorDef> {
    let mut wanted: HashSet<_> =
        grads.iter().filter_map(|grad| if let Grad::Dense(name) = grad { Some(name.clone()) } else { None }).collect();
    operators.reverse();
    operators.retain(|operator| {
        let is_needed = operator.output.iter().any(|name| wanted.contains(name));
        if is_needed {
            wanted.extend(operator.input.iter().cloned());
        }
        is_needed
    });
    operators.reverse();
    operators
}

fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let dtype = working_type(crate::promotion::promote(a.dtype(), b.dtype())?)?;
    ensure!(a.shape() == b.shape(), "the gradients {a} and {b} are of one tensor, but differ in shape");
    cached!(define("Add", 2)).compute([a.cast(dtype)?, b.cast(dtype)?])
}

impl Variable {
    /// Records `result` as computed from this variable. `backward` turns the result's gradient into this variable's.
    pub fn derive_with(
        &self,
        result: Tensor,
        backward: impl Fn(Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Self> {
        let node = self.edge()?.map(|edge| TapeNode::numbered(Rule::Given(Box::new(backward)), vec![Some(edge)]));
        Self::computed(result, node.map(|node| node.output(0)))
    }

    /// Adds to the `grad` of each leaf that this variable was computed from.
    ///
    /// `gradient` is the gradient of this variable, which for a single element is one by default.
    pub fn backward(&self, gradient: Option<&Self>, retain: bool) -> Result<()> {
        let values = self.values();
        let seed = match gradient {
            Some(gradient) => sharing::snapshot(&gradient.values())?,
            None if values.len() == 1 => Tensor::from_slice(values.shape(), &[1f32])?,
            None => {
                return Err(Error::new(format!(
                    "the tensor is {values}, but only one element has an implied gradient"
                ))
                .help("sum it first, or pass its gradient"));
            }
        };
        let seed = seed.to(values.device())?;
        ensure!(seed.shape() == values.shape(), "the gradient is {seed}, but the tensor is {values}");
        let was_recording = set_recording(true);
        let root = self.edge();
        set_recording(was_recording);
        let root = root?.ok_or_else(|| Error::new("the tensor was not computed from any that requires grad"))?;

        let mut waiting = BTreeMap::new();
        let mut arrived = vec![(root, seed)];
        let interrupt = interrupt::current();
        loop {
            for (edge, grad) in arrived.drain(..) {
                match edge {
                    Edge::Leaf(leaf) => leaf.accumulate(grad)?,
                    Edge::Computed(Output(node, position)) => {
                        let count = node.output_count();
                        let (_, grads) = waiting.entry(node.number).or_insert_with(|| (node, vec![None; count]));
                        grads[position] = Some(match &grads[position] {
                            Some(sum) => add(sum, &grad)?,
                            None => grad,
                        });
                    }
                }
            }
            let Some((_, (node, grads))) = waiting.pop_last() else { return Ok(()) };
            interrupt.check()?;
            let grads = node.backward(grads, retain)?;
            arrived.extend(node.edges.iter().zip(grads).filter_map(|(edge, grad)| Some((edge.clone()?, grad?))));
        }
    }

    fn accumulate(&self, mut grad: Tensor) -> Result<()> {
        if !self.requires_grad() {
            return Ok(());
        }
        let values = self.values();
        let _lock = self.lock_accumulation();
        grad.reshape(values.shape())?;
        match self.grad().map(|sum| sum.values()) {
            Some(sum) => aliasing::assign(&sum, &add(&sum, &grad)?.cast(sum.dtype())?),
            None if grad.dtype() == values.dtype() => self.set_grad(Some(Self::new(grad)?)),
            None => self.set_grad(Some(Self::new(grad.cast(values.dtype())?)?)),
        }
    }
}
