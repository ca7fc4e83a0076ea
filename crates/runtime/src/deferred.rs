//! Blobs whose value is computed only if someone reads it.
//!
//! A compiled region fuses most of its operators' results away. It leaves each such blob a [`Deferred`], which
//! [`Blob::read`] and [`Blob::write`] replace by the value, so no reader can tell.

use std::sync::Arc;

use crate::{Blob, Object, Result, Value};

/// Computes the values of some blobs. It is called while other blobs are locked, so it must touch none.
pub trait Deferred: Send + Sync {
    /// The value that was left to it under this key.
    fn compute(&self, key: usize) -> Result<Value>;
}

struct Pending {
    source: Arc<dyn Deferred>,
    key: usize,
}

impl Object for Pending {
    fn description(&self) -> &'static str {
        "a value that is yet to be computed"
    }
}

/// The net has run without an error, so only a lack of memory leads to this.
struct Lost;

impl Object for Lost {
    fn description(&self) -> &'static str {
        "a value that there was no memory to compute"
    }
}

#[inline]
pub(crate) fn is_pending(value: &Value) -> bool {
    matches!(value, Value::Object(object) if (&**object as &dyn std::any::Any).is::<Pending>())
}

/// Replaces a pending value by what it stands for.
#[cold]
pub(crate) fn settle(value: &mut Value) {
    if let Some(pending) = value.as_object::<Pending>() {
        *value = pending.source.compute(pending.key).unwrap_or_else(|_| Value::Object(Arc::new(Lost)));
    }
}

impl Blob {
    /// Makes the blob hold what `source` computes for `key`, once that is needed.
    pub fn defer(&self, source: Arc<dyn Deferred>, key: usize) {
        self.set(Value::Object(Arc::new(Pending { source, key })));
    }
}
