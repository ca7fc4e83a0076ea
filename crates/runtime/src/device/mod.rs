//! Running operators on GPUs.
//!
//! Operators are lowered to nodes, and an [`Engine`] makes a function of those. Consecutive steps of a net share one
//! function. An operator that cannot be lowered runs on the CPU between two copies.

mod differentiation;
mod function;
mod lowering;
mod region;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use demitasse_proto::{DeviceOption, device_type};
use demitasse_tensor::{DType, Device, Tensor, sharing};
use parking_lot::Mutex;

pub use self::differentiation::has_lowering;
pub use self::function::{Function, FunctionBuilder, OperatorError};
pub(crate) use self::lowering::Lowerings;
pub(crate) use self::region::Regions;
use crate::onnx::{Graph, Node, WireId};
use crate::{Error, Fact, InputLocation, Operator, Registry, Result, Value};

/// A node that overwrites the rows of its first input that its second names, and gives that input.
pub const PUT_ROWS: &str = "PutRows";

/// [`PUT_ROWS`], but it adds to the rows, once for each time that one is named.
pub const ADD_ROWS: &str = "AddRows";

/// A node that makes all later ones a loop. In each round it gives the positions of some of its indices, none twice.
pub const ROUNDS: &str = "Rounds";

/// A result of a [`Function`].
pub enum Outcome {
    /// A tensor that nothing else holds.
    New(Tensor),
    /// The input at this position.
    Input(usize),
}

/// An error of a compiled graph.
pub struct Failure {
    /// The first result of the node that failed, if one did.
    pub wire: Option<WireId>,
    #[allow(missing_docs)]
    pub error: Error,
}

/// A compiled graph.
pub type Compiled = dyn Fn(&[Tensor]) -> Result<Vec<Outcome>, Failure> + Send + Sync;

/// What an [`Engine`] makes of a graph.
#[allow(missing_docs)]
pub enum Compilation {
    Done(Arc<Compiled>),
    /// The engine has no counterpart of the node that gives this wire.
    Lacks(WireId),
}

/// Compiles graphs into functions on the GPUs. The Python package installs one that uses PyTorch.
pub trait Engine: Send + Sync {
    /// The registry in which a gradient operator finds its forward operator.
    fn registry(&self) -> &Registry;

    /// Fails unless there is such a GPU.
    fn require(&self, gpu: u16) -> Result<()>;

    /// Whether a GPU has kernels for the nodes of one operator, whose inputs and outputs have these types.
    fn supports(&self, nodes: &[Node], dtypes: &[DType]) -> bool;

    /// Makes a function of a graph. Each input comes with whether it is given on the host.
    fn compile(&self, gpu: u16, graph: Graph, inputs: &[(WireId, bool)], outputs: &[WireId]) -> Result<Compilation>;

    /// Shows the user a warning.
    fn warn(&self, message: &str) -> Result<()>;
}

static ENGINE: OnceLock<&'static dyn Engine> = OnceLock::new();

static FALLBACKS: AtomicUsize = AtomicUsize::new(0);

/// How often an operator has run on the CPU for want of a lowering.
pub fn fallback_count() -> usize {
    FALLBACKS.load(Relaxed)
}

/// Sets the process's engine, once.
pub fn install(engine: &'static dyn Engine) {
    ENGINE.get_or_init(|| engine);
}

fn engine() -> Result<&'static dyn Engine> {
    ENGINE.get().copied().ok_or_else(|| without_device("a GPU"))
}

/// Counts a run on the CPU between two copies, and warns the first time for each type of operator.
pub fn announce_fallback(kind: &str) -> Result<()> {
    static ANNOUNCED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    FALLBACKS.fetch_add(1, Relaxed);
    if ANNOUNCED.lock().insert(kind.into()) {
        engine()?.warn(&format!("{kind} has no lowering for such inputs, so it runs on the CPU between two copies"))?;
    }
    Ok(())
}

fn without_device(name: &str) -> Error {
    Error::unsupported(format!("it is placed on {name}, which is not available"))
        .help("remove the device option, or open the model with demitasse.load(..., device=\"cpu\")")
}

/// Fails unless tensors can lie on that device.
pub fn require(device: Device) -> Result<()> {
    match device {
        Device::Cpu => Ok(()),
        Device::Cuda(gpu) => engine()?.require(gpu),
    }
}

/// The device that a device option names, which must exist.
pub fn device_of(option: Option<&DeviceOption>) -> Result<Device> {
    let (kind, index) = option.map_or((None, None), |option| (option.device_type, option.cuda_gpu_id));
    let device = match (kind.unwrap_or(device_type::PROTO_CPU), u16::try_from(index.unwrap_or(0))) {
        // These two name libraries that ran on the CPU.
        (device_type::PROTO_CPU | device_type::PROTO_MKLDNN | device_type::PROTO_IDEEP, _) => Device::Cpu,
        (device_type::PROTO_CUDA, Ok(gpu)) => Device::Cuda(gpu),
        (kind, _) => {
            let name = device_type::name(kind).unwrap_or("device").trim_start_matches("PROTO_");
            return Err(without_device(&format!("{name} {}", index.unwrap_or(0))));
        }
    };
    require(device).map(|()| device)
}

/// The value on a device, if it is of a kind that can leave the host.
pub fn moved(value: &Value, device: Device) -> Result<Value> {
    match value {
        Value::Tensor(tensor) if tensor.dtype() != DType::String => Ok(tensor.to(device)?.into()),
        other => Ok(other.clone()),
    }
}

fn read<'a>(source: &InputLocation<'a>, outputs: &'a [&mut Value]) -> &'a Value {
    match *source {
        InputLocation::Value(value) => value,
        InputLocation::Output(output) => outputs[output],
    }
}

/// Gives an output its result, in the memory that it has if others see that.
fn deliver(output: &mut Value, result: Value) -> Result<()> {
    match (output, result) {
        (Value::Tensor(held), Value::Tensor(result)) if sharing::is_alias(held) => held.copy_from(&result)?,
        (output, result) => *output = result,
    }
    Ok(())
}

impl Operator {
    /// The GPU of its first input that lies on one.
    pub(crate) fn gpu_of_inputs(sources: &[InputLocation<'_>], outputs: &[&mut Value]) -> Option<u16> {
        sources.iter().find_map(|source| read(source, outputs).as_tensor()?.device().gpu())
    }

    /// [`Self::run`] for an operator of a net, whose inputs must lie where it is placed.
    pub(crate) fn run_placed(
        &self,
        device: Device,
        sources: &[InputLocation<'_>],
        outputs: &mut [&mut Value],
    ) -> Result<()> {
        let declaration = self.declaration();
        let takes_any = declaration.takes_any_device
            && (device.is_gpu() || !declaration.only_reshapes || declaration.host_outputs == [0]);
        let checked = if takes_any { &[] } else { sources };
        for (input, source) in checked.iter().enumerate().filter(|(input, _)| !declaration.reads_only_shape(*input)) {
            let tensor = read(source, outputs).as_tensor().filter(|tensor| tensor.dtype() != DType::String);
            let is_free = device.is_gpu() && declaration.host_inputs.contains(&input);
            if let Some(tensor) = tensor.filter(|tensor| tensor.device() != device && !is_free) {
                let name = &self.definition().input[input];
                let found = tensor.device();
                let error = Error::new(format!("{name:?} lies on {found}, but the operator is placed on {device}"));
                return Err(self.blame(error.help("core.InjectCrossDeviceCopies adds the copies that a net needs")));
            }
        }
        match device {
            Device::Cuda(gpu) => self.run_on_gpu(gpu, true, sources, outputs),
            Device::Cpu if declaration.shape_inputs.is_some() && Self::gpu_of_inputs(sources, outputs).is_some() => {
                self.run_on_downloads(device, sources, outputs)
            }
            Device::Cpu => self.run(sources, outputs),
        }
    }

    /// Runs the operator on a GPU. Unless it `is_placed` there by its net, the sizes that it gives stay on the host.
    pub(crate) fn run_on_gpu(
        &self,
        gpu: u16,
        is_placed: bool,
        sources: &[InputLocation<'_>],
        outputs: &mut [&mut Value],
    ) -> Result<()> {
        if self.declaration().takes_any_device && !self.declaration().only_reshapes {
            return self.run_here(sources, outputs);
        }
        let mut run = || match self.lowering(
            gpu,
            is_placed,
            &sources.iter().map(|source| read(source, outputs)).collect::<Vec<_>>(),
        )? {
            Some(lowering) => lowering.call(sources, outputs),
            None => self.fall_back(gpu, sources, outputs),
        };
        run().map_err(|error| if error.is_from_operator() { error } else { self.blame(error) })
    }

    fn fall_back(&self, gpu: u16, sources: &[InputLocation<'_>], outputs: &mut [&mut Value]) -> Result<()> {
        // An operator with nothing to download only makes values, as a fill does, and does not hold the GPU up.
        let is_downloaded = |(input, source)| {
            let is_on_gpu = read(source, outputs).as_tensor().is_some_and(|tensor| tensor.device().is_gpu());
            is_on_gpu && !self.declaration().reads_only_shape(input)
        };
        if sources.iter().enumerate().any(is_downloaded) {
            announce_fallback(self.definition().kind())?;
        }
        self.run_on_downloads(Device::Cuda(gpu), sources, outputs)
    }

    /// Runs the kernel on copies of the inputs on the CPU, and moves the results to `target`.
    fn run_on_downloads(
        &self,
        target: Device,
        sources: &[InputLocation<'_>],
        outputs: &mut [&mut Value],
    ) -> Result<()> {
        let download = |(input, source)| match read(source, outputs) {
            // A fill may read a short list as its shape.
            Value::Tensor(tensor) if self.declaration().reads_only_shape(input) && !tensor.is_short_list() => {
                Ok(Tensor::zeros(tensor.dtype(), tensor.shape())?.into())
            }
            value => moved(value, Device::Cpu),
        };
        let inputs = sources.iter().enumerate().map(download).collect::<Result<Vec<_>>>()?;
        let results = self.evaluate_narrow(inputs)?;
        for (position, (output, result)) in outputs.iter_mut().zip(results).enumerate() {
            let device = if self.declaration().host_outputs.contains(&position) { Device::Cpu } else { target };
            deliver(output, moved(&result, device)?)?;
        }
        Ok(())
    }

    /// [`Self::evaluate`], with float32 in place of 16-bit floats if the kernel refuses those. A GPU takes them for most
    /// operators, and the CPU for few.
    pub fn evaluate_narrow(&self, inputs: Vec<Value>) -> Result<Vec<Value>> {
        self.evaluate(inputs.iter().cloned()).or_else(|error| self.evaluate_widened(&inputs).ok_or(error))
    }

    fn evaluate_widened(&self, inputs: &[Value]) -> Option<Vec<Value>> {
        let cast = |value: &Value, dtype: Option<DType>| match (value, dtype) {
            (Value::Tensor(tensor), Some(dtype)) => tensor.cast(dtype).ok().map(Value::from),
            _ => Some(value.clone()),
        };
        let is_narrow = |fact: &Fact| fact.dtype.is_some_and(DType::is_narrow_float);
        let facts: Vec<_> = inputs.iter().map(Fact::like_value).collect();
        if !self.declaration().is_pure || !facts.iter().any(is_narrow) {
            return None;
        }
        let wanted = self.infer(&Vec::from_iter(&facts)).ok()?;
        let wide = inputs.iter().zip(&facts).map(|(input, fact)| cast(input, is_narrow(fact).then_some(DType::F32)));
        let results = self.evaluate(wide.collect::<Option<Vec<_>>>()?).ok()?;
        results.iter().zip(wanted).map(|(result, fact)| cast(result, fact.dtype)).collect()
    }
}
