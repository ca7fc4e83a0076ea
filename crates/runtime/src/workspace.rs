//! Named blobs and nets.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use demitasse_proto::{NetDef, OperatorDef};
use demitasse_tensor::Tensor;
use parking_lot::RwLock;

use crate::device::Regions;
use crate::{Blob, Error, Generators, Net, Operator, RegionFinder, Registry, Result, Step, ensure, interrupt, net};

/// Named blobs and nets. Clones are the same workspace, and any number of threads may use it at once.
///
/// The workspace's own locks are held only to look a name up, never while an operator runs or a value is released.
#[derive(Clone)]
pub struct Workspace(Arc<Contents>);

impl std::fmt::Debug for Workspace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Workspace").field(&self.blob_names()).finish()
    }
}

/// The reference that a step holds to its workspace. It is weak, because the workspace owns the step.
pub(crate) struct WeakWorkspace(Weak<Contents>);

struct Contents {
    registry: &'static Registry,
    region_finder: Option<RegionFinder>,
    parent: Option<Workspace>,
    root_folder: RwLock<PathBuf>,
    generators: Arc<Generators>,
    blobs: RwLock<HashMap<String, Blob>>,
    nets: RwLock<HashMap<String, Arc<Net>>>,
}

impl Workspace {
    /// An empty workspace whose nets use the operators of `registry`.
    pub fn new(registry: &'static Registry) -> Self {
        Self::with_parent(registry, None, None)
    }

    /// An empty workspace whose nets run the regions that `finder` finds as compiled programs.
    pub fn with_compiler(registry: &'static Registry, finder: RegionFinder) -> Self {
        Self::with_parent(registry, Some(finder), None)
    }

    /// A workspace that reads and writes this one's blobs, and keeps the new ones to itself.
    pub fn child(&self) -> Self {
        Self::with_parent(self.registry(), self.region_finder(), Some(self.clone()))
    }

    fn with_parent(registry: &'static Registry, region_finder: Option<RegionFinder>, parent: Option<Self>) -> Self {
        let root_folder = parent.as_ref().map(Self::root_folder).unwrap_or_default().into();
        let generators = parent.as_ref().map(Self::generators).cloned().unwrap_or_default();
        Self(Arc::new(Contents {
            registry,
            region_finder,
            parent,
            root_folder,
            generators,
            blobs: RwLock::default(),
            nets: RwLock::default(),
        }))
    }

    /// The operators that its nets can use.
    pub fn registry(&self) -> &'static Registry {
        self.0.registry
    }

    pub(crate) fn region_finder(&self) -> Option<RegionFinder> {
        self.0.region_finder
    }

    /// The folder in which `Save` and `Load` look for relative paths. It is empty for the working directory.
    pub fn root_folder(&self) -> PathBuf {
        self.0.root_folder.read().clone()
    }

    /// Changes [`Self::root_folder`].
    pub fn set_root_folder(&self, folder: PathBuf) {
        *self.0.root_folder.write() = folder;
    }

    /// The random generators of the seeded operators that run here. A child shares its parent's.
    pub fn generators(&self) -> &Arc<Generators> {
        &self.0.generators
    }

    /// This workspace, its parent, and so on.
    fn ancestors(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |workspace| workspace.0.parent.as_ref())
    }

    /// The blob of that name, here or in a parent.
    pub fn find_blob(&self, name: &str) -> Option<Blob> {
        self.ancestors().find_map(|workspace| workspace.0.blobs.read().get(name).cloned())
    }

    /// The blob of that name, or an error that suggests the nearest.
    pub fn blob(&self, name: &str) -> Result<Blob> {
        self.find_blob(name).ok_or_else(|| {
            Error::new(format!("there is no blob {name:?} in the workspace"))
                .help("feed it, or run the net that writes it first")
                .suggest(name, self.blob_names())
        })
    }

    /// The blob of that name, which is made, empty, if there is none.
    pub fn create_blob(&self, name: &str) -> Blob {
        self.find_blob(name).unwrap_or_else(|| self.0.blobs.write().entry(name.into()).or_default().clone())
    }

    /// Gives `blob` a name in this workspace, hiding any other of that name. Nets that exist keep the old one.
    pub fn insert_blob(&self, name: &str, blob: Blob) -> Option<Blob> {
        self.0.blobs.write().insert(name.into(), blob)
    }

    /// Forgets a blob of this workspace, and returns it.
    pub fn remove_blob(&self, name: &str) -> Option<Blob> {
        self.0.blobs.write().remove(name)
    }

    /// The sorted names of the blobs that are not a parent's.
    pub fn local_blob_names(&self) -> Vec<String> {
        sorted_keys(&self.0.blobs.read())
    }

    /// The names of its own blobs, and then of its parents'.
    pub fn blob_names(&self) -> Vec<String> {
        self.ancestors().flat_map(Self::local_blob_names).collect()
    }

    /// Gives a blob a tensor's values.
    pub fn feed(&self, name: &str, tensor: Tensor) -> Result<()> {
        self.create_blob(name).feed(tensor)
    }

    /// A blob's tensor as it is now.
    pub fn fetch(&self, name: &str) -> Result<Tensor> {
        self.blob(name)?.fetch(name)
    }

    /// Runs one operator.
    pub fn run_operator_once(&self, definition: OperatorDef) -> Result<()> {
        let step = Step::new(self, Operator::new(self.registry(), definition, None)?)?;
        if step.device().is_gpu() { Regions::default().run(&[step]).map(drop) } else { step.run() }
    }

    /// Runs a net without keeping it. No operator runs unless all are valid.
    pub fn run_net_once(&self, definition: NetDef) -> Result<()> {
        let mut net = Net::new(self, definition)?;
        // One run does not repay compiling.
        net.region_finder = None;
        net.run()
    }

    /// Runs operators as they arrive and drops each after its run, so that an init net is never whole in memory.
    pub fn run_streamed(&self, header: &NetDef, operators: impl Iterator<Item = Result<OperatorDef>>) -> Result<()> {
        let interrupt = interrupt::current();
        operators.enumerate().try_for_each(|(index, operator)| {
            interrupt.check()?;
            net::bind(self, header, index, operator?)?.run()
        })
    }

    /// Prepares a net and keeps it under its name.
    pub fn create_net(&self, definition: NetDef, overwrite: bool) -> Result<Arc<Net>> {
        let name = definition.name().to_owned();
        ensure!(definition.name.is_some(), "the net has no name, but needs one to be kept in a workspace");
        if !overwrite && self.0.nets.read().contains_key(&name) {
            return Err(
                Error::new(format!("there already is a net {name:?}")).help("pass overwrite=True to replace it")
            );
        }
        let net = Arc::new(Net::new(self, definition)?);
        let replaced = self.0.nets.write().insert(name, net.clone());
        drop(replaced);
        Ok(net)
    }

    /// The net of that name, or an error that suggests the nearest.
    pub fn net(&self, name: &str) -> Result<Arc<Net>> {
        let net = self.0.nets.read().get(name).cloned();
        net.ok_or_else(|| {
            Error::new(format!("there is no net {name:?} in the workspace"))
                .help("create it first")
                .suggest(name, self.net_names())
        })
    }

    /// Forgets a net, and returns it.
    pub fn remove_net(&self, name: &str) -> Option<Arc<Net>> {
        self.0.nets.write().remove(name)
    }

    /// The sorted names of its nets.
    pub fn net_names(&self) -> Vec<String> {
        sorted_keys(&self.0.nets.read())
    }

    pub(crate) fn downgrade(&self) -> WeakWorkspace {
        WeakWorkspace(Arc::downgrade(&self.0))
    }
}

impl WeakWorkspace {
    pub(crate) fn upgrade(&self) -> Option<Workspace> {
        self.0.upgrade().map(Workspace)
    }
}

fn sorted_keys<T>(map: &HashMap<String, T>) -> Vec<String> {
    let mut names: Vec<_> = map.keys().cloned().collect();
    names.sort();
    names
}
