//! `Workspace`. The class of that name in `caffe2.python` wraps this one, and serializes the messages for it.

use std::collections::{BTreeMap, HashMap};

use demitasse_proto::{Message, NetDef, OperatorDef, PlanDef};
use demitasse_runtime::{self as runtime, Error, Fact, Operator, Step, data_type, fork, interrupt};
use demitasse_tensor::Extents;
use pyo3::prelude::*;

use crate::blob::{self, Blob};
use crate::error::{OrRaise, to_exception_in_net};
use crate::gil::released;
use crate::net::Net;
use crate::plan::BackgroundPlan;

/// Blob names, each with a shape and the number of a `DataType`.
type Shapes = Vec<(String, Vec<usize>, i32)>;

/// Named blobs and nets.
#[pyclass(frozen, module = "demitasse._native")]
pub struct Workspace(pub runtime::Workspace);

impl Workspace {
    fn with_net<T: Send>(
        py: Python<'_>,
        definition: &[u8],
        work: impl FnOnce(NetDef) -> runtime::Result<T> + Send,
    ) -> PyResult<T> {
        let mut name = String::new();
        let result = released(py, || {
            let net = NetDef::decode(definition)?;
            net.name().clone_into(&mut name);
            work(net)
        });
        result.map_err(|error| to_exception_in_net(py, error, &name))
    }

    fn fact(&self, name: &str) -> runtime::Result<Fact> {
        let blob = self.0.blob(name)?;
        blob.with_borrowed(|| Ok(blob.read().as_tensor().map(Fact::like).unwrap_or_default()))
    }
}

#[pymethods]
impl Workspace {
    #[new]
    fn new() -> Self {
        Self(runtime::Workspace::with_compiler(crate::registry(), demitasse_compiler::find_regions))
    }

    fn child(&self) -> Self {
        Self(self.0.child())
    }

    fn set_root_folder(&self, folder: std::path::PathBuf) {
        self.0.set_root_folder(folder);
    }

    fn blob(&self, name: String) -> PyResult<Blob> {
        Ok(Blob { blob: self.0.blob(&name).or_raise()?, name })
    }

    fn blobs(&self) -> BTreeMap<String, Blob> {
        let entry = |name: String| Some((name.clone(), Blob { blob: self.0.find_blob(&name)?, name }));
        self.0.blob_names().into_iter().filter_map(entry).collect()
    }

    fn blob_names(&self) -> Vec<String> {
        self.0.blob_names()
    }

    fn local_blob_names(&self) -> Vec<String> {
        self.0.local_blob_names()
    }

    fn has_blob(&self, name: &str) -> bool {
        self.0.find_blob(name).is_some()
    }

    fn create_blob(&self, name: String) -> Blob {
        Blob { blob: self.0.create_blob(&name), name }
    }

    fn remove_blob(&self, name: &str) -> bool {
        self.0.remove_blob(name).is_some()
    }

    fn feed(&self, name: &str, value: &Bound<'_, PyAny>, device_option: Option<&Bound<'_, PyAny>>) -> PyResult<bool> {
        blob::feed(name, || self.0.create_blob(name), value, device_option).map(|()| true)
    }

    fn fetch<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        blob::fetch(py, name, &self.0.blob(name).or_raise()?)
    }

    fn net(&self, name: &str) -> PyResult<Net> {
        self.0.net(name).map(Net).or_raise()
    }

    fn nets(&self) -> BTreeMap<String, Net> {
        let entry = |name: String| self.0.net(&name).ok().map(|net| (name, Net(net)));
        self.0.net_names().into_iter().filter_map(entry).collect()
    }

    fn create_net(&self, py: Python<'_>, definition: &[u8], overwrite: bool) -> PyResult<Net> {
        Self::with_net(py, definition, |net| self.0.create_net(net, overwrite)).map(Net)
    }

    fn remove_net(&self, name: &str) -> PyResult<()> {
        self.0.net(name).or_raise()?;
        self.0.remove_net(name);
        Ok(())
    }

    #[pyo3(signature = (definition, runs = 1))]
    fn run_operator(&self, py: Python<'_>, definition: &[u8], runs: usize) -> PyResult<bool> {
        let run = || {
            let step = Step::new(&self.0, Operator::new(self.0.registry(), OperatorDef::decode(definition)?, None)?)?;
            for run in 0..runs {
                if run > 0 {
                    fork::safe_point();
                    interrupt::current().check()?;
                }
                step.run_checked()?;
            }
            Ok(true)
        };
        released(py, run).or_raise()
    }

    fn run_net_once(&self, py: Python<'_>, definition: &[u8]) -> PyResult<bool> {
        Self::with_net(py, definition, |net| self.0.run_net_once(net)).map(|()| true)
    }

    fn run_plan(&self, py: Python<'_>, definition: &[u8]) -> PyResult<bool> {
        released(py, || self.0.run_plan(&PlanDef::decode(definition)?)).map(|()| true).or_raise()
    }

    fn start_plan(&self, definition: &[u8]) -> PyResult<BackgroundPlan> {
        BackgroundPlan::start(self.0.clone(), PlanDef::decode(definition).or_raise()?)
    }

    /// The floating-point operations, bytes written and bytes read of an operator on these blobs.
    fn operator_cost(&self, py: Python<'_>, definition: &[u8], inputs: Vec<String>) -> PyResult<(usize, usize, usize)> {
        let cost = released(py, || {
            let operator = Operator::new(self.0.registry(), OperatorDef::decode(definition)?, None)?;
            // Integers may be sizes, on which the outputs depend.
            let fact = |name: &String| match self.fact(name)? {
                Fact { dtype: Some(dtype), quantization: None, .. } if dtype.is_integer() => {
                    self.0.fetch(name).map(Fact::constant)
                }
                other => Ok(other),
            };
            let facts = inputs.iter().map(fact).collect::<Result<Vec<_>, _>>()?;
            operator.cost(&facts.iter().collect::<Vec<_>>())
        });
        cost.map(|cost| (cost.flops, cost.bytes_written, cost.bytes_read)).or_raise()
    }

    /// The shapes and types that follow from `given`, or else from the workspace's blobs, for nets run in order.
    fn infer_shapes(&self, py: Python<'_>, nets: Vec<Vec<u8>>, given: Option<Shapes>) -> PyResult<Shapes> {
        let stated = |(name, shape, code): (String, Vec<usize>, i32)| {
            let unknown = || Error::new(format!("{name:?} is given the type {code}, which is no DataType"));
            let dtype = data_type::from_caffe2(code).ok_or_else(unknown)?;
            Ok((name, Fact::new(dtype, shape.as_slice())))
        };
        let present = |name: String| self.fact(&name).map(|fact| (name, fact));
        let infer = || {
            let mut facts: HashMap<_, _> = match given {
                Some(given) => given.into_iter().map(stated).collect::<runtime::Result<_>>()?,
                None => self.0.blob_names().into_iter().map(present).collect::<runtime::Result<_>>()?,
            };
            for net in &nets {
                demitasse_graph::infer_shapes(self.0.registry(), NetDef::decode(net)?, &mut facts)?;
            }
            let known = |(name, fact): (String, Fact)| {
                Some((name, fact.dims?.sizes()?.to_vec(), data_type::to_caffe2(fact.dtype?)?))
            };
            Ok(facts.into_iter().filter_map(known).collect())
        };
        released(py, infer).or_raise()
    }
}
