//! Running one operator on the blobs of a workspace.

use std::collections::HashSet;
use std::sync::Arc;

use demitasse_proto::OperatorDef;
use demitasse_tensor::Device;
use demitasse_tensor::device::is_used;
use rand_xoshiro::Xoshiro256PlusPlus;
use smallvec::SmallVec;

use crate::operator::guarded;
use crate::workspace::WeakWorkspace;
use crate::{Blob, Declaration, Error, InputLocation, Object, Operator, Result, Value, Workspace, device, external};

/// The blobs and the workspace of one run, for a kernel declared with `run_in_workspace`. No blob is locked.
#[allow(missing_docs)]
pub struct WorkspaceCall<'a> {
    pub workspace: &'a Workspace,
    pub definition: &'a OperatorDef,
    /// Where the operator is placed.
    pub device: Device,
    pub inputs: &'a [Blob],
    pub outputs: &'a [Blob],
    operator: &'a Operator,
}

impl WorkspaceCall<'_> {
    /// A generator for this run, as from [`Call::random`](crate::Call::random).
    pub fn random(&self) -> Xoshiro256PlusPlus {
        self.operator.next_generator()
    }

    /// An input that holds a `T`.
    pub fn object<T: Object>(&self, input: usize) -> Result<Arc<T>> {
        self.inputs[input].fetch_value()?.object(&self.definition.input[input])
    }
}

/// How a step uses one blob.
#[derive(Clone, Copy)]
enum Access {
    /// The blob is the nth of those that are only read.
    Read(usize),
    /// The blob is the output at this position.
    Write(usize),
}

/// An operator bound to the blobs of a workspace.
pub struct Step {
    operator: Operator,
    device: Device,
    workspace: WeakWorkspace,
    inputs: SmallVec<[Blob; 4]>,
    outputs: SmallVec<[Blob; 2]>,
    /// Each blob once, in the order that all steps lock in, so that none can deadlock.
    locks: SmallVec<[(Blob, Access); 4]>,
    /// For each input, how its blob is locked.
    sources: SmallVec<[Access; 4]>,
    /// For each output, whether what it held before does not matter.
    only_overwrites: SmallVec<[bool; 8]>,
}

impl Step {
    /// Finds the operator's inputs, which must exist, and creates its outputs.
    pub fn new(workspace: &Workspace, mut operator: Operator) -> Result<Self> {
        operator.root_folder = workspace.root_folder();
        let definition = operator.definition();
        let device = device::device_of(definition.device_option.as_ref()).map_err(|error| operator.blame(error))?;
        let inputs: SmallVec<[Blob; 4]> = definition
            .input
            .iter()
            .map(|name| workspace.blob(name))
            .collect::<Result<_>>()
            .map_err(|error| operator.blame(error))?;
        let mut outputs: SmallVec<[Blob; 2]> =
            definition.output.iter().map(|name| workspace.create_blob(name)).collect();

        create_inner_outputs(workspace, operator.declaration(), definition);
        operator.randomness.use_generators(workspace.generators());

        let locks = plan_locks(&inputs, &mut outputs);
        let access_of = |input: &Blob| locks[locks.partition_point(|(blob, _)| blob.id() < input.id())].1;
        let sources: SmallVec<[Access; 4]> = inputs.iter().map(access_of).collect();
        let mut only_overwrites = SmallVec::from_elem(operator.declaration().is_pure, outputs.len());
        for access in &sources {
            if let Access::Write(output) = *access {
                only_overwrites[output] = false;
            }
        }
        Ok(Self {
            operator,
            device,
            workspace: workspace.downgrade(),
            inputs,
            outputs,
            locks,
            sources,
            only_overwrites,
        })
    }

    /// The operator.
    pub fn operator(&self) -> &Operator {
        &self.operator
    }

    /// Where the operator is placed.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The blobs that the operator reads.
    pub fn inputs(&self) -> &[Blob] {
        &self.inputs
    }

    /// The blobs that the operator writes.
    pub fn outputs(&self) -> &[Blob] {
        &self.outputs
    }

    /// Runs the operator, with its blobs locked.
    pub fn run(&self) -> Result<()> {
        while !external::with_borrowed(self.blobs(), || self.try_run())? {}
        Ok(())
    }

    pub(crate) fn blobs(&self) -> impl Iterator<Item = &Blob> + Clone {
        self.locks.iter().map(|(blob, _)| blob)
    }

    /// Gives `false`, having done nothing, if one of the blobs has just got an external tensor.
    fn try_run(&self) -> Result<bool> {
        if let Some(kernel) = &self.operator.declaration.workspace_kernel {
            let run = || {
                let workspace =
                    &self.workspace.upgrade().ok_or_else(|| Error::new("its workspace no longer exists"))?;
                let definition = self.operator.definition();
                let call = WorkspaceCall {
                    workspace,
                    definition,
                    device: self.device,
                    inputs: &self.inputs,
                    outputs: &self.outputs,
                    operator: &self.operator,
                };
                kernel(&*self.operator.arguments, &call).and_then(|()| self.upload_outputs())
            };
            return guarded(run).map(|()| true).map_err(|error| self.operator.blame(error));
        }
        let mut reads = SmallVec::<[_; 6]>::new();
        let mut writes = SmallVec::<[_; 6]>::new();
        writes.resize_with(self.outputs.len(), || None);
        for (blob, access) in &self.locks {
            let value: &Value = match *access {
                Access::Read(position) => {
                    reads.push(blob.read());
                    &reads[position]
                }
                Access::Write(output) if self.only_overwrites[output] => writes[output].insert(blob.overwrite()),
                Access::Write(output) => writes[output].insert(blob.write()),
            };
            if blob.has_become_external(value) {
                return Ok(false);
            }
        }
        let mut sources = SmallVec::<[InputLocation<'_>; 6]>::new();
        for access in &self.sources {
            sources.push(match *access {
                Access::Read(position) => InputLocation::Value(&reads[position]),
                Access::Write(output) => InputLocation::Output(output),
            });
        }
        let mut outputs = SmallVec::<[&mut Value; 6]>::new();
        writes.iter_mut().flatten().for_each(|guard| outputs.push(guard));
        if self.device.is_gpu() || is_used() {
            self.operator.run_placed(self.device, &sources, &mut outputs).map(|()| true)
        } else {
            self.operator.run_here(&sources, &mut outputs).map(|()| true)
        }
    }

    /// Moves the outputs to the operator's GPU, after a kernel such as `Load` has made them on the host.
    fn upload_outputs(&self) -> Result<()> {
        let declaration = self.operator.declaration();
        if !self.device.is_gpu() || declaration.has_inline_nets {
            return Ok(());
        }
        for (position, blob) in self.outputs.iter().enumerate() {
            let value = blob.read().clone();
            if value.as_tensor().is_some_and(|tensor| tensor.device().is_cpu())
                && !declaration.host_outputs.contains(&position)
            {
                blob.set(device::moved(&value, self.device)?);
            }
        }
        Ok(())
    }
}

/// Lists each blob once, in the order of their ids, with the way that the step uses it.
///
/// If several outputs name one blob, the last one writes it, and the others are given blobs that nobody reads.
fn plan_locks(inputs: &[Blob], outputs: &mut [Blob]) -> SmallVec<[(Blob, Access); 4]> {
    let mut written = HashSet::new();
    let mut locks = SmallVec::<[(Blob, Access); 4]>::new();
    for (position, output) in outputs.iter_mut().enumerate().rev() {
        if !written.insert(output.id()) {
            *output = Blob::default();
        }
        locks.push((output.clone(), Access::Write(position)));
    }
    locks.extend(inputs.iter().map(|blob| (blob.clone(), Access::Read(0))));
    // The sort is stable, so a blob that is both written and read keeps its entry for writing.
    locks.sort_by_key(|(blob, _)| blob.id());
    locks.dedup_by_key(|(blob, _)| blob.id());
    let reads = locks.iter_mut().filter(|(_, access)| matches!(access, Access::Read(_)));
    for (position, (_, access)) in reads.enumerate() {
        *access = Access::Read(position);
    }
    locks
}

/// Creates the blobs that an operator's inline nets write, so that later operators can be bound to them.
fn create_inner_outputs(workspace: &Workspace, declaration: &Declaration, definition: &OperatorDef) {
    if !declaration.has_inline_nets {
        return;
    }
    let nets = definition.arg.iter().filter_map(|argument| argument.n.as_ref());
    for inner in nets.flat_map(|net| &net.op) {
        for name in &inner.output {
            workspace.create_blob(name);
        }
        if let Some(declaration) = workspace.registry().find(inner.kind()) {
            create_inner_outputs(workspace, &declaration, inner);
        }
    }
}
