//! A model's weights, inputs and state, shared between the threads that run it.

mod assemble;
mod export;
mod feed;
mod open;
mod port;
mod run;
mod signature;

use std::collections::HashMap;
use std::sync::Arc;

use demitasse_ir::{Graph, Unpack, ValueId};
use demitasse_kernels::Precision;
use demitasse_runtime::{Value, Workspace};
use demitasse_tensor::Device;
use parking_lot::Mutex;

pub use self::export::Layer;
pub use self::port::Port;
pub(crate) use self::signature::Uses;
use crate::program::{Program, Target};

/// How to open a model.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The blobs to return, in place of those that the net declares or leaves unread.
    pub outputs: Option<Vec<String>>,
    /// The threads of one run, or zero for the process's default.
    pub threads: usize,
    /// Whether the nets may run code and touch files.
    pub trusted: bool,
    /// The GPU to run on, if any.
    pub device: Device,
    /// What the CPU multiplies in, where it can.
    pub precision: Precision,
    /// A workspace that supplies what the nets read and the init net does not write. It is never written.
    pub outer: Option<Workspace>,
}

/// The kind of file that a model came from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Caffe2,
    /// Its inputs must be as declared, since the import relied on that.
    Onnx,
}

/// What feeding a blob does.
#[derive(Clone, Copy)]
enum Role {
    /// The value is for this run: an input, or state.
    Variable(ValueId),
    /// The model is compiled again with the new value.
    Weight(ValueId),
    /// It is refused unless the value is the same, because the ONNX import built that value into the graph.
    Inlined(ValueId),
    /// The value goes into the workspace of the pinned blobs.
    Pinned,
    /// Nothing, since no output depends on it.
    Unused,
}

/// The weights as they are now, and the program that was compiled for them.
struct Compiled {
    weights: HashMap<ValueId, Weight>,
    program: Program,
}

#[derive(Clone)]
enum Weight {
    Plain(Value),
    Packed(Unpack),
}

/// A net with frozen weights and declared outputs. Any number of threads may run it at once.
pub struct Model {
    name: Option<String>,
    format: Format,
    /// The graph as it was read, without the weights. Its outputs are the model's, and then the next value of the state.
    graph: Graph,
    roles: HashMap<String, Role>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// The sources that can differ from run to run.
    variables: Vec<ValueId>,
    /// The variables that the net overwrites.
    state: Vec<ValueId>,
    threads: usize,
    target: Arc<Target>,
    compiled: Mutex<Arc<Compiled>>,
    /// What each variable holds when it is not fed. A run that reads state keeps the lock, so such runs take turns.
    remembered: Mutex<HashMap<ValueId, Value>>,
}

impl Model {
    /// The blobs that are meant to be fed.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The blobs whose values the outputs depend on: inputs, state and weights.
    pub fn feedable_blobs(&self) -> impl Iterator<Item = &str> {
        self.roles.iter().filter(|(_, role)| !matches!(role, Role::Unused)).map(|(name, _)| name.as_str())
    }

    /// The threads of one run, or zero for the process's default.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The blobs that a run returns.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }
}
