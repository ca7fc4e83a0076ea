//! The eager tensor.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use demitasse_runtime::{Error, Result, ensure};
use demitasse_tensor::{DType, Device, Tensor, sharing};
use parking_lot::{Mutex, MutexGuard};

use crate::aliasing;
use crate::tape::{self, Edge, Output};

/// A tensor with an identity and a history. Clones are the same variable, and its views see each other's writes.
#[derive(Clone)]
pub struct Variable(Arc<Inner>);

struct Inner {
    /// Nothing is dropped under this lock, since that can release foreign memory.
    state: Mutex<State>,
    /// Held while a gradient is added, since several threads may run backward passes that end in one parameter.
    accumulating: Mutex<()>,
    /// How often a recorded write has replaced the variable's history.
    rewrites: AtomicU64,
    /// The variable that this is a view of, and its `rewrites` when the view was taken.
    base: Option<(Variable, u64)>,
}

struct State {
    values: Tensor,
    history: History,
    grad: Option<Variable>,
}

#[derive(Clone)]
enum History {
    Constant,
    Leaf,
    Computed(Output),
}

impl Variable {
    /// Makes a constant. It shares the tensor's memory if that is foreign or an alias, and otherwise owns its values.
    #[inline]
    pub fn new(values: Tensor) -> Result<Self> {
        Ok(Self::assemble(aliasing::adopt(values)?, None, None))
    }

    #[inline]
    fn assemble(values: Tensor, origin: Option<Output>, base: Option<(Self, u64)>) -> Self {
        let state = State { values, history: origin.map_or(History::Constant, History::Computed), grad: None };
        Self(Arc::new(Inner {
            state: Mutex::new(state),
            accumulating: Mutex::new(()),
            rewrites: AtomicU64::new(0),
            base,
        }))
    }

    pub(crate) fn computed(values: Tensor, origin: Option<Output>) -> Result<Self> {
        Ok(Self::assemble(aliasing::adopt(values)?, origin, None))
    }

    pub(crate) fn view_with(&self, values: Tensor, origin: Option<Output>) -> Self {
        let base = self.0.base.clone().unwrap_or_else(|| (self.clone(), self.0.rewrites.load(Relaxed)));
        Self::assemble(values, origin, Some(base))
    }

    /// A view of the values. It is an alias, so a slice of it must not be held across a write to the variable.
    #[inline]
    pub fn values(&self) -> Tensor {
        let values = self.0.state.lock().values.clone();
        let Some(moved) = sharing::moved(&values) else { return values };
        self.0.state.lock().values = moved.clone();
        moved
    }

    #[inline]
    pub(crate) fn inspect<T>(&self, read: impl FnOnce(&Tensor) -> T) -> T {
        read(&self.0.state.lock().values)
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.inspect(Tensor::dtype)
    }

    /// The device that holds the values.
    pub fn device(&self) -> Device {
        self.inspect(Tensor::device)
    }

    /// The number of elements.
    #[inline]
    pub fn element_count(&self) -> usize {
        self.inspect(Tensor::len)
    }

    /// Whether this and `other` are the same variable.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// A constant on the same memory.
    pub fn detach(&self) -> Self {
        Self::assemble(self.values(), None, None)
    }

    /// Gives this variable the memory, type and shape of `other`, and records nothing.
    pub fn set_values(&self, other: &Self) -> Result<()> {
        let values = other.values();
        let fits = self.is_leaf() || values.shape() == self.values().shape();
        ensure!(fits, "a computed tensor that requires grad cannot take the shape of {values}");
        ensure!(
            values.dtype().is_float() || !self.requires_grad(),
            "a tensor that requires grad cannot become {values}"
        );
        let _old = std::mem::replace(&mut self.0.state.lock().values, values);
        Ok(())
    }

    /// Whether gradients flow to this variable.
    #[inline]
    pub fn requires_grad(&self) -> bool {
        !matches!(self.0.state.lock().history, History::Constant)
    }

    /// Whether no recorded operator has computed this variable.
    pub fn is_leaf(&self) -> bool {
        !matches!(self.0.state.lock().history, History::Computed(_))
    }

    pub(crate) fn is_view(&self) -> bool {
        self.0.base.is_some()
    }

    /// Starts or stops the gathering of gradients in a leaf.
    pub fn set_requires_grad(&self, required: bool) -> Result<()> {
        let mut state = self.0.state.lock();
        let dtype = state.values.dtype();
        ensure!(dtype.is_float() || !required, "the tensor holds {dtype}, but only floating-point ones have gradients");
        match state.history {
            History::Computed(_) if required => {}
            History::Computed(_) => {
                return Err(Error::new("the tensor was computed from one that requires grad").help("use detach()"));
            }
            _ => state.history = if required { History::Leaf } else { History::Constant },
        }
        Ok(())
    }

    /// The sum of the gradients that have reached a leaf.
    pub fn grad(&self) -> Option<Self> {
        self.0.state.lock().grad.clone()
    }

    pub(crate) fn lock_accumulation(&self) -> MutexGuard<'_, ()> {
        self.0.accumulating.lock()
    }

    /// Replaces or clears [`Self::grad`].
    pub fn set_grad(&self, grad: Option<Self>) -> Result<()> {
        if let Some(grad) = &grad {
            let found = grad.values();
            let wanted = self.values();
            ensure!(!grad.is(self), "a tensor cannot be its own gradient");
            let fits =
                (found.device(), found.dtype(), found.shape()) == (wanted.device(), wanted.dtype(), wanted.shape());
            ensure!(fits, "the gradient is {found}, but {wanted} is wanted");
        }
        let _old = std::mem::replace(&mut self.0.state.lock().grad, grad.map(|grad| grad.detach()));
        Ok(())
    }

    /// Where this variable's gradient goes, if one is to be recorded.
    #[inline]
    pub(crate) fn edge(&self) -> Result<Option<Edge>> {
        if !tape::is_recording() {
            return Ok(None);
        }
        let history = self.0.state.lock().history.clone();
        let is_stale = self.0.base.as_ref().is_some_and(|(base, seen)| base.0.rewrites.load(Relaxed) != *seen);
        match history {
            History::Leaf => Ok(Some(Edge::Leaf(self.clone()))),
            _ if is_stale => Err(Error::new("the base of this view has since been changed in place, with gradients")
                .help("take the view again")),
            History::Constant => Ok(None),
            History::Computed(output) => Ok(Some(Edge::Computed(output))),
        }
    }

    /// Gives this variable the history of `result`, whose values have just been written into it.
    pub(crate) fn take_history_of(&self, result: &Self) {
        let history = result.0.state.lock().history.clone();
        let _old = std::mem::replace(&mut self.0.state.lock().history, history);
        self.0.rewrites.fetch_add(1, Relaxed);
    }

    /// Moves the memory to where other processes can map it. All views follow; other frameworks keep the old memory.
    #[cfg(unix)]
    pub fn share_memory(&self) -> Result<()> {
        aliasing::move_to_shared_memory(&self.values())?;
        drop(self.values());
        Ok(())
    }
}
