//! `demitasse._native`, the extension module under both Python packages.

#![allow(unexpected_cfgs, reason = "PyO3's `multiple-pymethods` names systems that some compilers do not know")]

mod array;
mod blob;
mod caffe;
mod collectives;
mod cuda;
mod database;
mod dlpack;
mod dtype;
mod error;
mod examples;
mod exchange;
mod fork;
mod functions;
mod gil;
mod graph;
mod indexing;
mod lowered;
mod memory;
mod model;
mod net;
mod observer;
mod onnx_file;
mod operands;
mod plan;
mod python_operator;
mod quantize;
mod release;
mod schema;
mod shared_memory;
mod tensor;
mod tensor_view;
mod torch;
mod video;
mod workspace;

use demitasse_runtime::Registry;
use pyo3::prelude::*;

fn registry() -> &'static Registry {
    demitasse_ops::registry()
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        array::{array_from_proto, array_to_proto},
        blob::Blob,
        caffe::{caffe_layer_types, translate_caffe},
        collectives::Endpoint,
        cuda::{fallback_count, has_lowering, on_gpu_storage, torch_view},
        database::{DatabaseCursor, DatabaseWriter},
        dlpack::from_capsule,
        dtype::{ElementType, PyDevice},
        error::set_operator_error_hook,
        examples::{call_on_smallest_tasks, enlarged_examples, operator_examples, operator_traits, operators_left_out},
        exchange::{from_numpy, inspect_memory, peek, strings},
        fork::pause_runs_at_fork,
        functions::{call_operator, concatenate, is_elementwise, set_recording, zeros},
        gil::check_interrupt,
        graph::{
            backward_pass, body_backward, clone_net, extract_predictor, inject_copies, operator_devices,
            operator_gradient, operators_between, plan_partial_clone, single_assignment,
        },
        memory::{dependencies, group_lifetimes, release_blobs, same_wiring, share_blobs},
        model::{Model, command, external_blobs, importable_operators},
        net::Net,
        observer::Observer,
        plan::BackgroundPlan,
        python_operator::set_python_operator_factory,
        quantize::quantize,
        release::run_pending_releases,
        schema::{OpSchema, OpSchemaArgument},
        shared_memory::{open_shared, shared_location},
        tensor::{Parameter, Tensor},
        tensor_view::TensorView,
        torch::array_on_torch,
        workspace::Workspace,
    };

    /// Caffe2's messages, as a serialized `FileDescriptorProto`.
    #[pyfunction]
    fn file_descriptor() -> Vec<u8> {
        demitasse_proto::file_descriptor()
    }

    /// The sorted names of Caffe2's operators.
    #[pyfunction]
    #[pyo3(signature = (with_private = false))]
    fn operator_names(with_private: bool) -> Vec<String> {
        crate::registry().names().into_iter().filter(|name| with_private || !name.starts_with("onnx::")).collect()
    }

    /// Makes it an error for an operator to turn finite inputs into an infinity or a NaN.
    #[pyfunction]
    fn require_finite_results(required: bool) {
        demitasse_runtime::require_finite_results(required);
    }

    #[pymodule_init]
    fn initialize(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::python_operator::register(crate::registry());
        crate::collectives::install();
        crate::cuda::install();
        crate::video::install();
        crate::dtype::add_all(module)?;
        crate::fork::pause_runs_at_fork(module.py())?;
        crate::release::stop_at_exit(module)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
