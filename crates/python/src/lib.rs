//! `demitasse._native`, the extension module under both Python packages.

mod array;
mod blob;
mod error;
mod examples;
mod gil;
mod graph;
mod memory;
mod model;
mod net;
mod observer;
mod plan;
mod python_operator;
mod schema;
mod tensor;
mod tensor_view;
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
        error::set_operator_error_hook,
        examples::operator_examples,
        graph::{
            backward_pass, clone_net, extract_predictor, inject_copies, operator_devices, operator_gradient,
            operators_between, plan_partial_clone, single_assignment,
        },
        memory::{dependencies, group_lifetimes, release_blobs, same_wiring, share_blobs},
        model::{Model, command, external_blobs},
        net::Net,
        observer::Observer,
        plan::BackgroundPlan,
        python_operator::set_python_operator_factory,
        schema::{OpSchema, OpSchemaArgument},
        tensor::Tensor,
        tensor_view::TensorView,
        workspace::Workspace,
    };

    /// Caffe2's messages, as a serialized `FileDescriptorProto`.
    #[pyfunction]
    fn file_descriptor() -> Vec<u8> {
        demitasse_proto::file_descriptor()
    }

    /// The sorted names of all operators.
    #[pyfunction]
    fn operator_names() -> Vec<String> {
        crate::registry().names()
    }

    /// Makes it an error for an operator to turn finite inputs into an infinity or a NaN.
    #[pyfunction]
    fn require_finite_results(required: bool) {
        demitasse_runtime::require_finite_results(required);
    }

    #[pymodule_init]
    fn initialize(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::python_operator::register(crate::registry());
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
