use std::collections::HashMap;
use std::sync::Arc;

use demitasse_proto::OperatorDef;
use demitasse_tensor::Device;
use demitasse_tensor::device::is_used;
use rand_xoshiro::Xoshiro256PlusPlus;
use smallvec::SmallVec;

use crate::operator::guarded;
use crate::workspace::WeakWorkspace;
use crate::{Blob, Declaration, Error, Object, Operator, Result, Source, Value, Workspace, device, external};

/// What a kernel declared with `run_in_workspace` sees of one run. No blob is locked.
#[allow(missing_docs)]
pub struct WorkspaceCall<'a> {
    pub workspace: &'a Workspace,
    pub definition: &'a OperatorDef,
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
    /// It is the nth of the blobs that are only read.
    Read(usize),
    /// It is this output.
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
    sources: SmallVec<[Access; 4]>,
}

impl Step {
    /// Finds the operator's inputs, which must exist, and creates its outputs.
    pub fn new(workspace: &Workspace, operator: Operator) -> Result<Self> {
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

        let mut locks = SmallVec::<[(Blob, Access); 4]>::new();
        locks.extend(outputs.iter().enumerate().rev().map(|(output, blob)| (blob.clone(), Access::Write(output))));
        locks.extend(inputs.iter().map(|blob| (blob.clone(), Access::Read(0))));
        locks.sort_by_key(|(blob, _)| blob.id());
        // Of outputs that name one blob, the last one writes it, and the others get blobs of their own.
        let mut discarded = HashMap::new();
        locks.dedup_by(|(blob, access), (kept, _)| {
            if let (true, Access::Write(output)) = (blob.id() == kept.id(), *access) {
                discarded.insert(output, Blob::default());
            }
            blob.id() == kept.id()
        });
        let reads = locks.iter_mut().filter(|(_, access)| matches!(access, Access::Read(_)));
        reads.enumerate().for_each(|(position, (_, access))| *access = Access::Read(position));
        let sources =
            inputs.iter().map(|input| locks[locks.partition_point(|(blob, _)| blob.id() < input.id())].1).collect();
        for (output, blob) in discarded {
            outputs[output] = blob.clone();
            locks.push((blob, Access::Write(output)));
        }
        Ok(Self { operator, device, workspace: workspace.downgrade(), inputs, outputs, locks, sources })
    }

    /// The operator.
    pub fn operator(&self) -> &Operator {
        &self.operator
    }

    /// The blobs that it reads.
    pub fn inputs(&self) -> &[Blob] {
        &self.inputs
    }

    /// The blobs that it writes.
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
                Access::Write(output) => writes[output].insert(blob.write()),
            };
            if blob.has_become_external(value) {
                return Ok(false);
            }
        }
        let mut sources = SmallVec::<[Source<'_>; 6]>::new();
        for access in &self.sources {
            sources.push(match *access {
                Access::Read(position) => Source::Value(&reads[position]),
                Access::Write(output) => Source::Output(output),
            });
        }
        let mut outputs = SmallVec::<[&mut Value; 6]>::new();
        writes.iter_mut().flatten().for_each(|guard| outputs.push(guard));
        match self.device.is_gpu() || is_used() {
            true => self.operator.run_placed(self.device, &sources, &mut outputs).map(|()| true),
            false => self.operator.run_here(&sources, &mut outputs).map(|()| true),
        }
    }

    /// Moves what a kernel that works on blobs has made on the host, as `Load` does, to the operator's GPU.
    fn upload_outputs(&self) -> Result<()> {
        let declaration = self.operator.declaration();
        for (position, blob) in
            self.outputs.iter().enumerate().filter(|_| self.device.is_gpu() && !declaration.has_inline_nets)
        {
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

fn create_inner_outputs(workspace: &Workspace, declaration: &Declaration, definition: &OperatorDef) {
    let nets = definition.arg.iter().filter(|_| declaration.has_inline_nets).filter_map(|argument| argument.n.as_ref());
    for inner in nets.flat_map(|net| &net.op) {
        inner.output.iter().for_each(|name| drop(workspace.create_blob(name)));
        workspace
            .registry()
            .find(inner.kind())
            .inspect(|declaration| create_inner_outputs(workspace, declaration, inner));
    }
}
