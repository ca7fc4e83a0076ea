//! Blobs, and the values that they hold.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use demitasse_proto::BlobProto;
use demitasse_tensor::{Bool, Device, Tensor, sharing};
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::deferred::{is_pending, settle};
use crate::external::BorrowState;
use crate::{Error, Quantization, Quantized, Result};

/// Something other than a tensor that a blob can hold, such as a mutex, a counter or a queue.
pub trait Object: Any + Send + Sync {
    /// The name of this kind of object in an error, such as "a mutex".
    fn description(&self) -> &'static str;

    /// Serialises the object's state. The registry must have a restorer for the message's `type`.
    fn save(&self) -> Result<BlobProto> {
        Err(Error::unsupported(format!("{} cannot be saved", self.description())))
    }
}

/// The contents of a blob.
#[derive(Clone, Default)]
#[allow(missing_docs)]
pub enum Value {
    /// Nothing has written the blob yet.
    #[default]
    Empty,
    Tensor(Tensor),
    Quantized(Quantized),
    Object(Arc<dyn Object>),
}

impl Value {
    /// A tensor, which is quantised if `quantization` says what its integers mean.
    pub fn new(tensor: Tensor, quantization: Option<Quantization>) -> Self {
        match quantization {
            Some(quantization) => Self::Quantized(Quantized { integers: tensor, quantization }),
            None => Self::Tensor(tensor),
        }
    }

    /// The tensor and its quantisation, if the value is a tensor of either kind.
    pub fn parts(&self) -> Option<(&Tensor, Option<Quantization>)> {
        match self {
            Self::Quantized(Quantized { integers, quantization }) => Some((integers, Some(*quantization))),
            _ => Some((self.as_tensor()?, None)),
        }
    }

    /// The tensor, if the value is a plain tensor.
    #[inline]
    pub fn as_tensor(&self) -> Option<&Tensor> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// The tensor, or an error that names the blob.
    #[inline]
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.as_tensor().ok_or_else(|| Error::new(format!("{name:?} holds {self}, but a tensor is wanted")))
    }

    /// The tensor, for writing. Anything else is first replaced by a tensor with arbitrary values.
    #[inline]
    pub fn make_tensor(&mut self) -> &mut Tensor {
        match self {
            Self::Tensor(tensor) => tensor,
            _ => {
                *self = Self::Tensor(match std::mem::take(self) {
                    Self::Quantized(old) => old.integers,
                    _ => Tensor::default(),
                });
                self.make_tensor()
            }
        }
    }

    /// The object, if the value is an object of type `T`.
    pub fn as_object<T: Object>(&self) -> Option<Arc<T>> {
        match self {
            Self::Object(object) => (object.clone() as Arc<dyn Any + Send + Sync>).downcast().ok(),
            _ => None,
        }
    }

    /// The object, or an error that names the blob.
    pub fn object<T: Object>(&self, name: &str) -> Result<Arc<T>> {
        let wanted = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
        self.as_object().ok_or_else(|| Error::new(format!("{name:?} holds {self}, not a {wanted}")))
    }
}

/// The value of a condition, which must be a single bool. `name` is for the error.
pub fn truth(condition: &Tensor, name: &str) -> Result<bool> {
    match condition.to(Device::Cpu)?.as_slice::<Bool>() {
        Ok([value]) => Ok(value.get()),
        _ => Err(Error::new(format!("the condition {name:?} is {condition}, but one bool is wanted"))),
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Empty => f.write_str("nothing"),
            Self::Tensor(tensor) => tensor.fmt(f),
            Self::Quantized(quantized) => write!(f, "quantised {}", quantized.integers),
            Self::Object(object) => f.write_str(object.description()),
        }
    }
}

/// A slot that holds one value. Clones are the same slot.
///
/// An operator holds the locks of its blobs while it runs. Hold at most one yourself, and never wait for one while
/// holding Python's GIL.
#[derive(Clone, Default)]
pub struct Blob(pub(crate) Arc<Slot>);

#[derive(Default)]
pub(crate) struct Slot {
    value: RwLock<Value>,
    pub(crate) borrow_state: BorrowState,
}

impl Blob {
    /// Locks the value for reading, and waits while an operator writes it.
    #[inline]
    pub fn read(&self) -> RwLockReadGuard<'_, Value> {
        let value = self.0.value.read();
        if !is_pending(&value) {
            return value;
        }
        drop(value);
        RwLockWriteGuard::downgrade(self.write())
    }

    /// Locks the value for writing, and waits while an operator uses it.
    #[inline]
    pub fn write(&self) -> RwLockWriteGuard<'_, Value> {
        let mut value = self.overwrite();
        if is_pending(&value) {
            settle(&mut value);
        }
        value
    }

    /// [`Self::write`] for a caller that does not read the old value, which is then not computed if it was deferred.
    #[inline]
    pub(crate) fn overwrite(&self) -> RwLockWriteGuard<'_, Value> {
        self.0.value.write()
    }

    /// Whether a write to this blob must show in another blob or in another framework.
    pub fn is_shared(&self) -> bool {
        self.may_be_external() || self.0.value.read().parts().is_some_and(|(tensor, _)| sharing::is_alias(tensor))
    }

    /// [`Self::read`], if that needs no waiting.
    pub fn try_read(&self) -> Option<RwLockReadGuard<'_, Value>> {
        self.0.value.try_read().filter(|value| !is_pending(value))
    }

    /// [`Self::write`], if that needs no waiting.
    pub fn try_write(&self) -> Option<RwLockWriteGuard<'_, Value>> {
        self.0.value.try_write().filter(|value| !is_pending(value))
    }

    /// Replaces the value, which ends any aliasing. The old one is released outside the lock.
    pub fn set(&self, value: impl Into<Value>) {
        let old = std::mem::replace(&mut *self.overwrite(), value.into());
        drop(old);
    }

    /// Gives the blob the tensor's values. If the blob is an alias of the same size, its aliases get them too.
    pub fn feed(&self, tensor: Tensor) -> Result<()> {
        self.with_borrowed(|| self.store(tensor))
    }

    fn store(&self, tensor: Tensor) -> Result<()> {
        let mut value = self.overwrite();
        let old = match &mut *value {
            Value::Tensor(held) if sharing::is_alias(held) => return Ok(held.copy_from(&tensor)?),
            held => std::mem::replace(held, tensor.into()),
        };
        drop(value);
        drop(old);
        Ok(())
    }

    /// The tensor as it is now, untouched by later writes. `name` is for the error.
    pub fn fetch(&self, name: &str) -> Result<Tensor> {
        self.with_borrowed(|| Ok(sharing::snapshot(self.read().tensor(name)?)?))
    }

    /// [`Self::fetch`], for a value of any kind.
    pub fn fetch_value(&self) -> Result<Value> {
        self.with_borrowed(|| match &*self.read() {
            Value::Tensor(tensor) => Ok(sharing::snapshot(tensor)?.into()),
            other => Ok(other.clone()),
        })
    }

    /// [`Self::feed`], for a value of any kind.
    pub fn feed_value(&self, value: Value) -> Result<()> {
        match value {
            Value::Tensor(tensor) => return self.feed(tensor),
            other => self.set(other),
        }
        Ok(())
    }

    /// A number that all clones of a blob share. Steps lock their blobs in its order.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}
