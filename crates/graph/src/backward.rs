//! The backward pass: reverse-mode differentiation of a list of operators.

use std::collections::{BTreeMap, HashMap, HashSet};

use demitasse_proto::{DeviceOption, NetDef, OperatorDef, device_type};
use demitasse_runtime::{Declaration, Error, Grad, Registry, Result};

use crate::control_flow::{differentiate_control_flow, is_control_flow};
use crate::gradient_blobs::{GradientBlobs, blobs_of};
use crate::ssa::{self, Assignment, Versioned};

/// Marks the operators that add up the parts of a gradient.
const SUM_TAG: &str = "is_auto_gen_sum_ops:1";
/// On a forward operator, keeps its other notes off those sums.
const ONLY_SUM_TAG: &str = "only_keep_is_auto_gen_sum_ops_tag";

/// Gives the gradient of one operator at a time.
pub trait Differentiate {
    /// The operators that turn the gradients of the outputs into those of the inputs, and where they leave each.
    fn differentiate(&self, operator: &OperatorDef, output_grads: &[Grad]) -> Result<(Vec<OperatorDef>, Vec<Grad>)>;
}

impl Differentiate for Registry {
    fn differentiate(&self, operator: &OperatorDef, output_grads: &[Grad]) -> Result<(Vec<OperatorDef>, Vec<Grad>)> {
        if is_control_flow(operator) {
            return differentiate_control_flow(operator, output_grads, self);
        }
        let blame = |error: Error| error.in_operator(None, operator);
        let declaration = self.get(operator.kind()).map_err(blame)?;
        declaration.verify(operator).map_err(|error| blame(error.within("it does not fit its schema")))?;
        if let Some(name) = lost_input(&declaration, operator, output_grads) {
            let lost = Error::new(format!("its gradient needs the input {name:?}, which it overwrites"));
            return Err(blame(lost.help("give its output a name of its own")));
        }
        declaration.differentiate(operator, output_grads)
    }
}

/// An input that an operator overwrites although its gradient needs the values.
///
/// Gradients of copies, of sums and of Python operators list inputs that they need at most the shape of, and nets
/// use those in place freely. A sum cannot be told from a product here, so `Mul` goes unchecked, as in Caffe2.
fn lost_input<'a>(declaration: &Declaration, operator: &'a OperatorDef, output_grads: &[Grad]) -> Option<&'a String> {
    let combines_elements = declaration.is_elementwise && declaration.inputs.most > 1;
    if combines_elements || declaration.only_reshapes || declaration.needs_workspace() {
        return None;
    }
    let mut in_place = operator.output.iter().enumerate().filter(|(_, name)| operator.input.contains(name));
    let is_needed = |&(output, name): &(usize, &String)| {
        let mut apart = operator.clone();
        apart.output[output].push_str(" (output)");
        let gradient = declaration.differentiate(&apart, output_grads);
        gradient.is_ok_and(|(operators, _)| operators.iter().any(|operator| operator.input.contains(name)))
    };
    in_place.find(is_needed).map(|(_, name)| name)
}

/// The blobs to differentiate, and how their gradients start.
#[derive(Clone, Debug, Default)]
pub struct Backward {
    /// The blobs to start from, each with the blobs that hold its gradient. [`Grad::None`] stands for all ones.
    pub seeds: Vec<(String, Grad)>,
    /// The device on which the seeds of ones are made.
    pub seed_device: Option<DeviceOption>,
}

/// The operators that compute gradients, to run after the forward ones.
#[derive(Clone, Debug, Default)]
pub struct BackwardPass {
    /// The gradient operators, in the order in which they run.
    pub operators: Vec<OperatorDef>,
    /// Where each blob's gradient ends up. For a blob that is updated in place, it is that of its first value.
    pub gradients: BTreeMap<String, Grad>,
}

impl Backward {
    /// Differentiates the sum of all elements of these blobs.
    pub fn of(losses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { seeds: losses.into_iter().map(|loss| (loss.into(), Grad::None)).collect(), seed_device: None }
    }

    /// Appends the backward pass to `net`, and returns where each blob's gradient ends up.
    pub fn append_to(&self, net: &mut NetDef, rules: &dyn Differentiate) -> Result<BTreeMap<String, Grad>> {
        let pass = self.build(&net.op, rules)?;
        net.op.extend(pass.operators);
        Ok(pass.gradients)
    }

    /// The backward pass of `forward`. Time and memory are linear in its length.
    pub fn build(&self, forward: &[OperatorDef], rules: &dyn Differentiate) -> Result<BackwardPass> {
        check_stop_gradients(forward)?;
        let mut last_versions = HashMap::new();
        let assignments = ssa::assignments(forward, &mut last_versions);
        let mut first_readers = HashMap::new();
        for (position, assignment) in assignments.iter().enumerate().rev() {
            first_readers.extend(assignment.inputs.iter().map(|&input| (input, position)));
        }
        let mut walk = Walk {
            forward,
            rules,
            writers: ssa::writers(&assignments),
            last_versions,
            first_readers,
            parts: HashMap::new(),
            complete: HashMap::new(),
            blobs: GradientBlobs::default(),
            pass: BackwardPass::default(),
        };
        walk.seed(self);
        for (position, assignment) in assignments.iter().enumerate().rev() {
            walk.step_back(position, assignment)?;
        }
        Ok(walk.pass)
    }
}

/// Refuses a `StopGradient` whose output nothing reads: it stops nothing, which is unlikely to be what was meant.
pub fn check_stop_gradients(forward: &[OperatorDef]) -> Result<()> {
    let read: HashSet<_> = forward.iter().flat_map(|operator| &operator.input).collect();
    for (position, operator) in forward.iter().enumerate().filter(|(_, operator)| operator.kind() == "StopGradient") {
        if operator.output.iter().any(|name| !read.contains(name)) {
            return Err(Error::new("nothing reads its output, so it stops no gradient")
                .help("use it in place, or let later operators read its output")
                .in_operator(Some(position), operator));
        }
    }
    Ok(())
}

/// What one reader, or a seed, adds to the gradient of a value.
struct Part {
    grad: Grad,
    /// Whether its blob was written for this purpose, and so is the natural place for the sum.
    is_own: bool,
    device: Option<DeviceOption>,
}

/// The state of a walk from the last operator to the first.
struct Walk<'a> {
    forward: &'a [OperatorDef],
    rules: &'a dyn Differentiate,
    last_versions: HashMap<&'a str, usize>,
    writers: HashMap<Versioned<'a>, usize>,
    first_readers: HashMap<Versioned<'a>, usize>,
    /// The parts of the gradient of each value that has readers still to be visited.
    parts: HashMap<Versioned<'a>, Vec<Part>>,
    /// The complete gradient of each value whose readers have all been visited, until its writer is.
    complete: HashMap<Versioned<'a>, Grad>,
    blobs: GradientBlobs,
    pass: BackwardPass,
}

impl<'a> Walk<'a> {
    fn seed(&mut self, backward: &'a Backward) {
        for (name, given) in &backward.seeds {
            let is_own = *given == Grad::None;
            let value = (name.as_str(), self.last_versions.get(name.as_str()).copied().unwrap_or(0));
            let grad = if is_own {
                let ones = self.blobs.claim(&format!("{name}_autogen_grad"));
                let fill = OperatorDef::new("ConstantFill", [name], [&ones]).with("value", 1.0);
                // The gradient of a loss on a GPU is read there, whichever device is current.
                let device = self.writers.get(&value).and_then(|&writer| self.forward[writer].device_option.as_ref());
                let gpu = device.filter(|device| device.device_type == Some(device_type::PROTO_CUDA));
                self.emit(fill, gpu.or(backward.seed_device.as_ref()).cloned());
                Grad::Dense(ones)
            } else {
                // The seed's blob is held once more and never released, since a net that wrote the caller's blob could not be run twice.
                blobs_of(given).chain(blobs_of(given)).for_each(|blob| self.blobs.hold(blob));
                given.clone()
            };
            self.parts.entry(value).or_default().push(Part { grad, is_own, device: None });
        }
        for (name, _) in &backward.seeds {
            let value = (name.as_str(), self.last_versions.get(name.as_str()).copied().unwrap_or(0));
            if !self.first_readers.contains_key(&value) {
                self.add_up(value);
            }
        }
    }

    fn emit(&mut self, operator: OperatorDef, device_option: Option<DeviceOption>) {
        self.pass.operators.push(OperatorDef { name: Some(String::new()), device_option, ..operator });
    }

    fn step_back(&mut self, position: usize, assignment: &Assignment<'a>) -> Result<()> {
        let operator = &self.forward[position];
        let output_grads: Vec<_> =
            assignment.outputs.iter().map(|output| self.complete.remove(output).unwrap_or_default()).collect();
        // `ZeroGradient` has no outputs: it exists to give its input a gradient.
        if output_grads.iter().any(|grad| *grad != Grad::None) || operator.kind() == "ZeroGradient" {
            self.differentiate(position, assignment, &output_grads)?;
        } else {
            self.check_not_lost(position, assignment)?;
        }
        for &input in &assignment.inputs {
            if self.first_readers[&input] == position {
                self.add_up(input);
            }
        }
        Ok(())
    }

    fn differentiate(&mut self, position: usize, assignment: &Assignment<'a>, output_grads: &[Grad]) -> Result<()> {
        let operator = &self.forward[position];
        let (mut operators, mut grads) = self.rules.differentiate(operator, output_grads)?;
        if grads.len() != operator.input.len() {
            let counts = format!("its gradient covers {} inputs, but it has {}", grads.len(), operator.input.len());
            return Err(Error::new(counts).in_operator(Some(position), operator));
        }
        self.check_still_there(position, assignment, output_grads, &operators, &grads)?;

        // The gradient of a blob's earlier value may now take the place of this one.
        for (&(name, version), grad) in assignment.outputs.iter().zip(output_grads) {
            if self.first_readers.contains_key(&(name, version - 1)) {
                blobs_of(grad).for_each(|blob| self.blobs.release(blob));
            }
            if assignment.inputs.contains(&(name, version - 1)) {
                self.pass.gradients.remove(name);
            }
        }
        let are_own = self.blobs.place(&mut operators, &mut grads);
        for ((&input, grad), is_own) in assignment.inputs.iter().zip(grads).zip(are_own) {
            if grad != Grad::None {
                let writer = operators.iter().rfind(|writer| blobs_of(&grad).any(|blob| writer.output.contains(blob)));
                let device = writer.unwrap_or(operator).device_option.clone();
                self.parts.entry(input).or_default().push(Part { grad, is_own, device });
            }
        }
        self.pass.operators.extend(operators);
        Ok(())
    }

    /// Fails if the gradient needs a forward blob that has been overwritten by the time that it runs.
    fn check_still_there(
        &self,
        position: usize,
        assignment: &Assignment<'a>,
        output_grads: &[Grad],
        operators: &[OperatorDef],
        grads: &[Grad],
    ) -> Result<()> {
        // Where the operator works in place, its gradient gets the output.
        let seen: HashMap<_, _> = assignment.inputs.iter().chain(&assignment.outputs).copied().collect();
        let mut others: HashSet<_> = output_grads.iter().flat_map(blobs_of).collect();
        let mut needed = Vec::new();
        for operator in operators {
            needed.extend(operator.input.iter().filter(|name| !others.contains(name)));
            others.extend(&operator.output);
        }
        needed.extend(grads.iter().flat_map(blobs_of).filter(|name| !others.contains(name)));
        for (name, version) in needed.into_iter().filter_map(|name| seen.get_key_value(name.as_str())) {
            if let Some(&culprit) = self.writers.get(&(*name, version + 1)) {
                let culprit = format!("operator {culprit} ({})", self.forward[culprit].kind());
                return Err(Error::new(format!(
                    "its gradient needs version {version} of {name:?}, which {culprit} overwrites"
                ))
                .help(format!("give the output of {culprit} a name of its own"))
                .in_operator(Some(position), &self.forward[position]));
            }
        }
        Ok(())
    }

    /// Fails if a differentiable result is overwritten unread by a value that has a gradient.
    ///
    /// Two results then share a name by mistake, and the first one would silently go untrained.
    fn check_not_lost(&self, position: usize, assignment: &Assignment<'a>) -> Result<()> {
        let operator = &self.forward[position];
        for &(name, version) in assignment.outputs.iter().filter(|output| !self.first_readers.contains_key(output)) {
            let (Some(grad), Some(&culprit)) = (self.pass.gradients.get(name), self.writers.get(&(name, version + 1)))
            else {
                continue;
            };
            let grad_of = |output: &String| if output == name { grad.clone() } else { Grad::None };
            let result = self.rules.differentiate(operator, &operator.output.iter().map(grad_of).collect::<Vec<_>>());
            if result.is_ok_and(|(operators, _)| !operators.is_empty()) {
                let culprit = format!("operator {culprit} ({})", self.forward[culprit].kind());
                return Err(Error::new(format!(
                    "{culprit} overwrites its version of {name:?} before anything reads it"
                ))
                .help("give the two outputs different names")
                .in_operator(Some(position), operator));
            }
        }
        Ok(())
    }

    /// Completes the gradient of a value, now that all its parts are known.
    fn add_up(&mut self, value: Versioned<'a>) {
        let Some(mut parts) = self.parts.remove(&value) else { return };
        let grad = if parts.len() == 1 { parts.remove(0).grad } else { self.sum(value.0, &parts) };
        self.pass.gradients.insert(value.0.into(), grad.clone());
        self.complete.insert(value, grad);
    }

    fn sum(&mut self, name: &str, parts: &[Part]) -> Grad {
        let device = Some(sum_device(parts));
        let mut dense = Vec::new();
        let mut indices = Vec::new();
        let mut values = Vec::new();
        for part in parts {
            match &part.grad {
                Grad::None => {}
                Grad::Dense(blob) => dense.push(blob.clone()),
                Grad::Sparse { indices: rows, values: blob } => {
                    indices.push(rows.clone());
                    values.push(blob.clone());
                }
            }
        }
        if !indices.is_empty() {
            let [indices, values] = [("indices", indices), ("values", values)].map(|(role, blobs)| {
                let joined = self.blobs.claim(&format!("{name}_grad_{role}_concat"));
                let outputs = [joined.clone(), format!("{joined}_split")];
                self.emit(OperatorDef::new("Concat", &blobs, outputs).with("axis", 0), device.clone());
                blobs.iter().for_each(|blob| self.blobs.release(blob));
                joined
            });
            if dense.is_empty() {
                return Grad::Sparse { indices, values };
            }
            let scattered = self.blobs.claim(&format!("{name}_grad_scattered"));
            self.emit(OperatorDef::new("SparseToDense", [&indices, &values, name], [&scattered]), device.clone());
            dense.push(scattered);
        }

        let natural = parts.iter().find_map(|part| match &part.grad {
            Grad::Dense(blob) if part.is_own => Some(blob.clone()),
            _ => None,
        });
        dense.iter().for_each(|blob| self.blobs.release(blob));
        let total = self.blobs.claim(&natural.unwrap_or_else(|| format!("{name}_grad")));
        dense.sort_by_key(|blob| *blob != total);
        self.emit(OperatorDef::new("Sum", dense, [&total]), device);
        Grad::Dense(total)
    }
}

fn sum_device(parts: &[Part]) -> DeviceOption {
    let devices = || parts.iter().filter_map(|part| part.device.as_ref());
    let mut device = devices().next().cloned().unwrap_or_default();
    if devices().flat_map(|device| &device.extra_info).any(|note| note.starts_with(ONLY_SUM_TAG)) {
        device.extra_info.clear();
    }
    device.extra_info.push(SUM_TAG.into());
    device
}
