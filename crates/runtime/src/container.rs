//! ONNX's values that hold other values: sequences of tensors, and optionals.
//!
//! An optional has no type of its own at run time. It is the value that it holds, or else [`Value::Empty`].

use std::fmt;
use std::sync::Arc;

use demitasse_tensor::{DType, Tensor};
use parking_lot::Mutex;

use crate::{Fact, Object, Result, Value, ensure};

/// What is known of a sequence or an optional before a run.
#[derive(Clone, Debug, PartialEq)]
pub enum Container {
    /// A sequence without tensors, which only takes those of this type.
    EmptySequence(DType),
    /// A sequence, and what holds for each of its tensors.
    Sequence(Fact),
    /// An optional, and what holds for its value if it has one.
    Optional(Fact),
}

impl From<Container> for Fact {
    fn from(container: Container) -> Self {
        Self { container: Some(Arc::new(container)), ..Self::default() }
    }
}

impl fmt::Display for Container {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::EmptySequence(dtype) => write!(f, "sequence of {dtype}"),
            Self::Sequence(element) => write!(f, "sequence of {element}"),
            Self::Optional(content) => write!(f, "optional {content}"),
        }
    }
}

impl Container {
    /// What holds of a value that is one of two, of which at least one is a container.
    pub(crate) fn either(a: &Fact, b: &Fact) -> Option<Self> {
        match (a.container.as_deref(), b.container.as_deref()) {
            (Some(Self::Optional(_)), _) | (_, Some(Self::Optional(_))) => {
                Some(Self::Optional(a.content().either(b.content())))
            }
            (Some(Self::Sequence(a)), Some(Self::Sequence(b))) => Some(Self::Sequence(a.either(b))),
            (Some(Self::EmptySequence(_)), other) | (other, Some(Self::EmptySequence(_))) => other.cloned(),
            _ => None,
        }
    }
}

impl Fact {
    /// Whether the value is an optional.
    pub fn is_optional(&self) -> bool {
        matches!(self.container.as_deref(), Some(Container::Optional(_)))
    }

    /// What holds for the value in an optional. Any other value is its own content.
    pub fn content(&self) -> &Self {
        match self.container.as_deref() {
            Some(Container::Optional(content)) => content,
            _ => self,
        }
    }

    /// What holds for each tensor of a sequence.
    pub fn element(&self) -> Self {
        match self.container.as_deref() {
            Some(Container::Sequence(element)) => element.clone(),
            Some(&Container::EmptySequence(dtype)) => Self { dtype: Some(dtype), ..Self::default() },
            _ => Self::default(),
        }
    }
}

/// Tensors of one type, in any shapes. A sequence never changes.
///
/// It is the first `length` tensors of a list that only grows. A longer sequence can therefore share the list, and a
/// loop that appends takes linear time.
pub struct Sequence {
    dtype: DType,
    list: Arc<Mutex<Vec<Tensor>>>,
    length: usize,
}

impl Object for Sequence {
    fn description(&self) -> &'static str {
        "a sequence"
    }
}

impl From<Sequence> for Value {
    fn from(sequence: Sequence) -> Self {
        Self::Object(Arc::new(sequence))
    }
}

fn check_type(tensor: &Tensor, dtype: DType) -> Result<()> {
    ensure!(tensor.dtype() == dtype, "a sequence of {dtype} cannot hold {tensor}");
    Ok(())
}

impl Sequence {
    /// A sequence of these tensors, which must all have the type `dtype`.
    pub fn new(dtype: DType, tensors: Vec<Tensor>) -> Result<Self> {
        tensors.iter().try_for_each(|tensor| check_type(tensor, dtype))?;
        Ok(Self { dtype, length: tensors.len(), list: Arc::new(tensors.into()) })
    }

    /// The type of its tensors.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of its tensors.
    pub fn length(&self) -> usize {
        self.length
    }

    /// The tensor at a position, if it is that long.
    pub fn get(&self, position: usize) -> Option<Tensor> {
        self.list.lock()[..self.length].get(position).cloned()
    }

    /// All its tensors.
    pub fn tensors(&self) -> Vec<Tensor> {
        self.list.lock()[..self.length].to_vec()
    }

    /// The sequence with one more tensor, at a position that is at most its length.
    pub fn with(&self, position: usize, tensor: Tensor) -> Result<Self> {
        check_type(&tensor, self.dtype)?;
        let mut list = self.list.lock();
        if position == list.len() {
            list.push(tensor);
            return Ok(Self { dtype: self.dtype, list: self.list.clone(), length: list.len() });
        }
        let mut tensors = list[..self.length].to_vec();
        tensors.insert(position, tensor);
        Self::new(self.dtype, tensors)
    }
}
