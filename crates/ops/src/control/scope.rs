//! Nets with blobs of their own, which a scope keeps from the forward pass to the backward pass.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use demitasse_proto::NetDef;
use demitasse_runtime::{Arguments, Error, Object, Registry, Result, Value, Workspace, WorkspaceCall, ensure};
use demitasse_tensor::Bool;
use parking_lot::Mutex;

use super::subnet::LazyNet;

/// The blobs that one run of a `Do` left, by their inner names.
type Frame = HashMap<String, Value>;

/// The saved blobs of a `Do`: a frame for each run whose gradient has not run yet.
#[derive(Default)]
struct Scope(Mutex<Vec<Frame>>);

impl Object for Scope {
    fn description(&self) -> &'static str {
        "a scope"
    }
}

#[derive(Arguments)]
struct Do {
    net: NetDef,
    inner_blobs: Vec<String>,
    outer_blobs_idx: Vec<usize>,
    #[default(false)]
    reuse_workspace: bool,
    #[default(false)]
    copy_external_blobs: bool,
    /// The inner workspace, and the names in it that stand for outer blobs.
    #[state]
    inner: OnceLock<(Workspace, Vec<String>)>,
    #[state]
    bound: LazyNet,
}

impl Do {
    /// Gives outer blobs their inner names. A blob that the forward pass `saved` under such a name takes precedence.
    fn link(&self, call: &WorkspaceCall<'_>, saved: &Frame) -> Result<(Workspace, Vec<String>)> {
        let (names, positions) = (&self.inner_blobs, &self.outer_blobs_idx);
        ensure!(names.len() == positions.len(), "inner_blobs is {names:?}, but outer_blobs_idx is {positions:?}");
        let outer: Vec<_> =
            [call.inputs, call.outputs].into_iter().flat_map(|blobs| &blobs[..blobs.len() - 1]).collect();
        let workspace = Workspace::new(call.workspace.registry());
        let mut linked = Vec::new();
        for (name, &position) in names.iter().zip(positions).filter(|(name, _)| !saved.contains_key(*name)) {
            ensure!(position < outer.len(), "{name:?} stands for outer blob {position}, but there are {}", outer.len());
            let earlier = workspace.insert_blob(name, outer[position].clone());
            ensure!(earlier.is_none(), "inner_blobs lists {name:?} twice");
            linked.push(name.clone());
        }
        Ok((workspace, linked))
    }

    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        let last = call.inputs.len() - 1;
        let is_gradient = call.definition.is_gradient_op == Some(true);
        let name = &call.definition.input[last];
        let scope = call.inputs[last].read().as_object::<Scope>();
        let scope = scope.ok_or_else(|| Error::new(format!("{name:?} holds no scope; CreateScope makes one")))?;
        let saved = if is_gradient || self.reuse_workspace { scope.0.lock().pop() } else { None };
        ensure!(saved.is_some() || !is_gradient, "the scope {name:?} holds no forward run to differentiate");
        let saved = saved.unwrap_or_default();

        let (workspace, linked) = match self.inner.get() {
            Some(inner) => inner,
            None => {
                let inner = self.link(call, &if is_gradient { saved.clone() } else { Frame::new() })?;
                self.inner.get_or_init(|| inner)
            }
        };
        for (name, value) in saved.into_iter().filter(|(name, _)| !linked.contains(name)) {
            workspace.create_blob(&name).set(value);
        }
        self.bound.run(workspace, &self.net)?;

        let mut frame = Frame::new();
        for name in workspace.local_blob_names() {
            let blob = workspace.blob(&name)?;
            if !linked.contains(&name) {
                frame.insert(name, std::mem::take(&mut *blob.write()));
            } else if self.copy_external_blobs {
                let value = blob.fetch(&name).map_or_else(|_| blob.read().clone(), Value::from);
                frame.insert(name, value);
            }
        }
        if !is_gradient {
            scope.0.lock().push(frame);
        }
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>("CreateScope", "An empty scope for `Do`.")
        .inputs("")
        .outputs("scope")
        .impure()
        .no_gradient()
        .run(|(), call| call.output_value(0).map(|value| *value = Value::Object(Arc::new(Scope::default()))));

    ops.declare_as::<()>("HasScope", "Whether a scope holds a run that has not been differentiated.")
        .inputs("scope")
        .impure()
        .run(|(), call| {
            call.output::<Bool>(0, [1usize])?[0] = (!call.object::<Scope>(0)?.0.lock().is_empty()).into();
            Ok(())
        });

    ops.declare::<Do>(
        "Runs `net` in a workspace of its own, and adds that to the scope. There, `inner_blobs` stand for the inputs \
         and outputs at `outer_blobs_idx`. As a gradient operator, it takes the last workspace back out.",
    )
    .inputs("read?..., scope")
    .outputs("written?..., scope")
    .run_in_workspace(Do::run);
}
