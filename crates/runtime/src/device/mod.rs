//! Running operators on GPUs.
//!
//! For each shape of input, an operator is lowered to nodes once, and an [`Engine`] makes a function of them. One that
//! cannot be lowered runs on the CPU between two copies.

mod differentiation;
mod lowering;

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use demitasse_proto::{DeviceOption, device_type};
use demitasse_tensor::{DType, Device, Tensor, sharing};
use parking_lot::Mutex;

pub use self::differentiation::has_lowering;
pub(crate) use self::lowering::Lowerings;
pub use self::lowering::expected;
use crate::onnx::{Graph, WireId};
use crate::{Error, InputLocation, Operator, Registry, Result, Value};

/// A node that overwrites the rows of its first input that its second names, and gives that input.
pub const PUT_ROWS: &str = "PutRows";

/// A result of a [`Function`].
pub enum Outcome {
    /// A tensor that nothing else holds.
    New(Tensor),
    /// The input at this position.
    Input(usize),
}

/// A compiled graph.
pub type Function = dyn Fn(&[Tensor]) -> Result<Vec<Outcome>> + Send + Sync;

/// Compiles graphs into functions on the GPUs. The Python package installs one that uses PyTorch.
pub trait Engine: Send + Sync {
    /// The registry in which a gradient operator finds its forward operator.
    fn registry(&self) -> &Registry;

    /// Fails unless there is such a GPU.
    fn require(&self, gpu: u16) -> Result<()>;

    /// Makes a function of a graph, or returns `None` if the engine lacks one of its nodes.
    ///
    /// Each input comes with whether it is given on the host.
    fn compile(
        &self,
        gpu: u16,
        graph: Graph,
        inputs: &[(WireId, bool)],
        outputs: &[WireId],
    ) -> Result<Option<Box<Function>>>;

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

/// Has the process's [`Engine`] compile a graph.
pub fn compile(gpu: u16, graph: Graph, inputs: &[(WireId, bool)], outputs: &[WireId]) -> Result<Option<Box<Function>>> {
    engine()?.compile(gpu, graph, inputs, outputs)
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
        for (input, source) in checked.iter().enumerate().skip(declaration.is_fill.into()) {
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
            Device::Cpu if declaration.is_fill && Self::gpu_of_inputs(sources, outputs).is_some() => {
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
        if Self::gpu_of_inputs(sources, outputs).is_some() {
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
        let inputs =
            sources.iter().map(|source| moved(read(source, outputs), Device::Cpu)).collect::<Result<Vec<_>>>()?;
        for (position, (output, result)) in outputs.iter_mut().zip(self.evaluate(inputs)?).enumerate() {
            let device = if self.declaration().host_outputs.contains(&position) { Device::Cpu } else { target };
            deliver(output, moved(&result, device)?)?;
        }
        Ok(())
    }
}
