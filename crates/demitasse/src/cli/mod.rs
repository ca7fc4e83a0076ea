//! The `demitasse` command. The Python wheel starts it through [`main`] too.

mod bench;
mod census;
mod convert;
mod detections;
mod diagram;
mod drawing;
mod inputs;
mod inspect;
mod pictures;
mod plan;
mod quantize;
mod report;
mod run;
mod second_shape;
mod weights;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};

use clap::{Args, Parser, Subcommand};
use demitasse_formats::Content;
use demitasse_kernels::Precision;
use demitasse_onnx::Lowered;
use demitasse_runtime::{Result, guarded};
use demitasse_tensor::{Device, Tensor};

pub use self::quantize::invented_inputs;
use self::report::{Report, printable, spinner};
use crate::source::ModelSource;
use crate::{Loader, Model};

/// Runs, inspects, times and converts Caffe2 and ONNX models.
#[derive(Parser)]
#[command(name = "demitasse", bin_name = "demitasse", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run a model on images or arrays, and print the top classes or save the outputs
    Run(run::Run),
    /// Show a model's inputs, outputs, operators, parameters and FLOPs, or the tensors in a file of weights
    Inspect(inspect::Inspect),
    /// Time a model, and each of its operators
    Bench(bench::Bench),
    /// Write a model as ONNX, PyTorch source, safetensors or a Caffe2 pair
    Convert(convert::Convert),
}

/// What the command can do only when Python has started it.
pub trait Python {
    /// The source of a PyTorch module, and its weights.
    fn torch_source(&self, lowered: &Lowered) -> Result<(String, Vec<(String, Tensor)>)>;
    /// Runs a file of such source.
    fn run_torch(&self, path: &Path, inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>>;
    /// Runs an ONNX file, if ONNX Runtime is installed.
    fn run_onnx(&self, path: &Path, inputs: &[(&str, Tensor)]) -> Result<Option<Vec<Tensor>>>;
}

/// What every command is told of the model.
#[derive(Args)]
struct Subject {
    /// The model, as a folder, an archive, an ONNX file or its nets in any order, and any images, .npy or .npz files to feed it
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Take the weights from this .npz, .pkl or safetensors file; only an .npz needs the flag
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// Return this blob in place of the model's outputs; may be repeated
    #[arg(long = "blob", value_name = "NAME")]
    blobs: Vec<String>,
    /// Threads to use [default: DEMITASSE_NUM_THREADS, OMP_NUM_THREADS, or all available]
    #[arg(long, value_name = "COUNT")]
    threads: Option<std::num::NonZeroUsize>,
    #[command(flatten)]
    inputs: inputs::InputOptions,
}

/// Where and how the commands that run a model do so.
#[derive(Args, Default)]
struct Placement {
    /// Where to run: cpu, cuda or cuda:1. A GPU needs the Python package, and PyTorch
    #[arg(long, default_value = "cpu", value_parser = parse_device)]
    device: Device,
    /// What the CPU multiplies in: float32, or bfloat16, which is faster and keeps two or three digits
    #[arg(long, default_value = "float32")]
    precision: Precision,
}

fn parse_device(name: &str) -> Result<Device, String> {
    match (name, name.strip_prefix("cuda:").map(str::parse)) {
        ("cpu", _) => Ok(Device::Cpu),
        ("cuda", _) => Ok(Device::Cuda(0)),
        (_, Some(Ok(gpu))) => Ok(Device::Cuda(gpu)),
        _ => Err("cpu, cuda or a name like cuda:1 is wanted".into()),
    }
}

impl Subject {
    /// The model's nets, and the paths that hold data.
    fn find(&self) -> Result<(ModelSource, Vec<PathBuf>)> {
        let is_data =
            |path: &PathBuf| matches!(Content::of_file(path), Ok(Content::Picture | Content::Npy | Content::Npz));
        let (mut data, mut nets): (Vec<_>, Vec<_>) = self.paths.iter().cloned().partition(is_data);
        if nets.is_empty() {
            nets.append(&mut data);
        }
        nets.extend(self.weights.clone());
        let _spinner = spinner("reading");
        Ok((ModelSource::find(&nets)?, data))
    }

    fn load(&self, source: ModelSource) -> Result<Model> {
        self.load_on(source, &Placement::default())
    }

    fn load_on(&self, source: ModelSource, placement: &Placement) -> Result<Model> {
        let Placement { device, precision } = *placement;
        if !precision.is_available() {
            eprintln!("warning: this processor cannot multiply in bfloat16, so the model runs in float32");
        }
        let mut loader = Loader::new().device(device).precision(precision).threads(self.threads.map_or(0, usize::from));
        if !self.blobs.is_empty() {
            loader = loader.outputs(&self.blobs);
        }
        let spinner = spinner("loading");
        loader.open_source(source, |done, total| spinner.set_message(format!("loading {}/{total}", done + 1)))
    }
}

/// Runs the command with these arguments, of which the first is its own name, and returns its exit code.
pub fn main(arguments: impl IntoIterator<Item = OsString>, python: Option<&dyn Python>) -> u8 {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(error) => {
            _ = error.print();
            return error.exit_code() as u8;
        }
    };
    let result = guarded(|| match &cli.command {
        Command::Run(command) => command.execute(),
        Command::Inspect(command) => command.execute(),
        Command::Bench(command) => command.execute(),
        Command::Convert(command) => command.execute(python),
    });
    // A reader that has gone, as after `| head`, is no fault of the command's, so a failed write is ignored.
    match result {
        Ok(Report { text, json }) => {
            _ = if cli.json { writeln!(std::io::stdout(), "{json:#}") } else { write!(std::io::stdout(), "{text}") };
            0
        }
        Err(error) => {
            if cli.json {
                _ = writeln!(std::io::stdout(), "{:#}", serde_json::json!({ "error": error.to_string() }));
            }
            let lines: Vec<_> = error.to_string().lines().map(printable).collect();
            _ = writeln!(std::io::stderr(), "error: {}", lines.join("\n"));
            1
        }
    }
}
