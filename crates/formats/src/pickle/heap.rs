//! The objects that a pickle makes, and the constructors that it may name.

use std::borrow::Cow;

use demitasse_tensor::{MAX_RANK, Tensor};
use npyz::Order;

use super::input::latin1;
use super::{DAMAGED, collect, extend};
use crate::error::Outcome;
use crate::npy::ElementType;

/// The longest string that counts as a name or a key.
const MAX_NAME: usize = 4096;
/// The bytes that may be copied out of strings, for each byte of the file. One string can be used any number of
/// times, so a small file could otherwise fill memory. Protocol 0 needs three for honest arrays.
const MAX_COPIES: usize = 3;

/// An object's position in the heap. Objects name each other by it, so cycles and deep nesting need no recursion.
pub(super) type Id = usize;

pub(super) enum Object<'a> {
    Integer(i64),
    /// Bytes, or text as UTF-8.
    Bytes(Cow<'a, [u8]>),
    /// A tuple, a list or a set.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dictionary(Vec<Id>),
    Constructor(Constructor),
    /// A NumPy dtype, by a name such as `<f4`.
    DType(String),
    /// An array that is still waiting for its state.
    EmptyArray,
    Array(Tensor),
    /// Anything that holds no weights, such as a float, a date or an array of strings.
    Ignored,
}

/// A class or function that a pickle may name.
#[derive(Clone, Copy)]
pub(super) enum Constructor {
    DType,
    EmptyArray,
    ArrayFromBuffer,
    Scalar,
    OrderedDict,
    DefaultDict,
    /// Before protocol 3, Python 3 writes bytes as text that is to be encoded in Latin-1.
    Encode,
    Bytes,
    /// Makes an [`Object::Ignored`].
    Ignored,
}

impl Constructor {
    pub fn find(module: &str, name: &str) -> Outcome<Self> {
        let module = format!("{module:.200}");
        // NumPy 2 and Python 3 have renamed a module each.
        let known_as = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins");
        Ok(match (known_as.as_str(), name) {
            ("numpy", "dtype") => Self::DType,
            ("numpy.core.multiarray", "_reconstruct") => Self::EmptyArray,
            ("numpy.core.multiarray", "scalar") => Self::Scalar,
            ("numpy.core.numeric", "_frombuffer") => Self::ArrayFromBuffer,
            ("collections", "OrderedDict") => Self::OrderedDict,
            ("collections", "defaultdict") => Self::DefaultDict,
            ("_codecs", "encode") => Self::Encode,
            ("builtins", "bytes") => Self::Bytes,
            ("numpy", "ndarray" | "matrix" | "memmap" | "recarray" | "record")
            | ("numpy.rec", "recarray")
            | ("numpy.matrixlib.defmatrix", "matrix")
            | ("numpy.core._internal", "_convert_to_stringdtype_kwargs")
            | ("builtins", "bytearray" | "complex" | "dict" | "float" | "frozenset" | "int" | "list" | "long")
            | ("builtins", "range" | "set" | "slice" | "xrange")
            | ("datetime", "date" | "datetime" | "time" | "timedelta" | "timezone") => Self::Ignored,
            _ => {
                let name = format!("{module}.{name:.200}");
                return Err(format!("the pickle would call {name:?}, but only arrays and plain data are read").into());
            }
        })
    }
}

pub(super) struct Heap<'a> {
    objects: Vec<Object<'a>>,
    /// The bytes that may still be copied out of strings.
    copy_budget: usize,
}

impl<'a> Heap<'a> {
    pub fn new(file_size: usize) -> Self {
        Self { objects: Vec::new(), copy_budget: MAX_COPIES * file_size }
    }

    pub fn add(&mut self, object: Object<'a>) -> Outcome<Id> {
        extend(&mut self.objects, [object])?;
        Ok(self.objects.len() - 1)
    }

    pub fn get(&self, id: Id) -> &Object<'a> {
        &self.objects[id]
    }

    /// A short string, such as a module's name.
    pub fn text(&self, id: Id) -> Outcome<String> {
        Ok(String::from_utf8_lossy(self.name(id).ok_or(DAMAGED)?).into())
    }

    /// The entries of a dictionary whose keys are strings.
    pub fn entries(&self, id: Id) -> Outcome<Vec<(&[u8], Id)>> {
        let Object::Dictionary(items) = self.get(id) else {
            return Err("the pickle holds no dictionary of arrays".into());
        };
        collect(items.as_chunks().0.iter().filter_map(|&[key, value]| Some((self.name(key)?, value))))
    }

    pub fn add_items(&mut self, container: Id, added: Vec<Id>) -> Outcome<()> {
        match &mut self.objects[container] {
            Object::Sequence(items) | Object::Dictionary(items) => extend(items, added),
            _ => Err(DAMAGED.into()),
        }
    }

    /// Makes what calling a constructor would make.
    pub fn construct(&mut self, constructor: Id, arguments: Id) -> Outcome<Object<'a>> {
        let &Object::Constructor(constructor) = self.get(constructor) else { return Err(DAMAGED.into()) };
        Ok(match (constructor, &self.tuple(arguments)?[..]) {
            // A dtype of records names a class, and not a type.
            (Constructor::DType, &[name, ..]) => {
                self.text(name).map_or(Object::Ignored, |name| Object::DType(format!("={name}")))
            }
            (Constructor::EmptyArray, _) => Object::EmptyArray,
            (Constructor::ArrayFromBuffer, &[data, dtype, shape, order]) => {
                let order = if self.name(order) == Some(b"F") { Order::Fortran } else { Order::C };
                self.array(data, dtype, &self.sizes(shape)?, order)?
            }
            // The buffer holds the axes in the order of their strides, and `axes` says how to transpose them back.
            (Constructor::ArrayFromBuffer, &[data, dtype, shape, _, axes]) => {
                match self.array(data, dtype, &self.sizes(shape)?, Order::C)? {
                    Object::Array(stored) => Object::Array(stored.permute(&self.sizes(axes)?)?.contiguous()?),
                    other => other,
                }
            }
            (Constructor::Scalar, &[dtype, data]) => self.scalar(dtype, data)?,
            (Constructor::OrderedDict, []) | (Constructor::DefaultDict, _) => Object::Dictionary(Vec::new()),
            // Python 2 gives an ordered dictionary its pairs as an argument.
            (Constructor::OrderedDict, &[pairs]) => self.dictionary_of_pairs(pairs)?,
            (Constructor::Encode, &[text, _]) => Object::Bytes(latin1(self.bytes_to_copy(text)?)?.into()),
            (Constructor::Bytes, []) => Object::Bytes(Cow::default()),
            (Constructor::Ignored, _) => Object::Ignored,
            _ => return Err(DAMAGED.into()),
        })
    }

    /// Does what an object's `__setstate__` would do.
    pub fn set_state(&mut self, target: Id, state: Id) -> Outcome<()> {
        // The state of these is their attributes, which hold no weights.
        if matches!(self.get(target), Object::Dictionary(_) | Object::Ignored) {
            return Ok(());
        }
        self.objects[target] = match (self.get(target), &self.tuple(state)?[..]) {
            (Object::DType(name), &[_version, byte_order, ..]) => {
                Object::DType(self.text(byte_order)? + name.get(1..).ok_or(DAMAGED)?)
            }
            (Object::EmptyArray, &[.., shape, dtype, is_fortran, data]) => {
                let order = if matches!(self.get(is_fortran), Object::Integer(1)) { Order::Fortran } else { Order::C };
                self.array(data, dtype, &self.sizes(shape)?, order)?
            }
            _ => return Err(DAMAGED.into()),
        };
        Ok(())
    }

    fn array(&mut self, data: Id, dtype: Id, shape: &[usize], order: Order) -> Outcome<Object<'a>> {
        let element = match self.get(dtype) {
            Object::DType(name) => ElementType::parse(name),
            Object::Ignored => None,
            _ => return Err(DAMAGED.into()),
        };
        match element {
            Some(element) => Ok(Object::Array(element.array(shape, order, self.bytes_to_copy(data)?)?)),
            None => Ok(Object::Ignored),
        }
    }

    /// NumPy's strings can be keys, and its numbers are arrays without axes.
    fn scalar(&mut self, dtype: Id, data: Id) -> Outcome<Object<'a>> {
        let text = match self.get(dtype) {
            Object::DType(name) if name.starts_with("|S") => self.bytes_to_copy(data)?.to_vec(),
            Object::DType(name) if name.starts_with("<U") => {
                let codes = self.bytes_to_copy(data)?.as_chunks().0.iter().copied().map(u32::from_le_bytes);
                codes.filter_map(char::from_u32).collect::<String>().into_bytes()
            }
            _ => return self.array(data, dtype, &[], Order::C),
        };
        Ok(Object::Bytes(text.into()))
    }

    fn dictionary_of_pairs(&mut self, pairs: Id) -> Outcome<Object<'a>> {
        // The list is used up, so that a small file cannot copy it many times.
        let Object::Sequence(pairs) = std::mem::replace(&mut self.objects[pairs], Object::Ignored) else {
            return Err(DAMAGED.into());
        };
        let mut items = Vec::new();
        for pair in pairs {
            extend(&mut items, self.tuple(pair)?)?;
        }
        Ok(Object::Dictionary(items))
    }

    fn name(&self, id: Id) -> Option<&[u8]> {
        match self.get(id) {
            Object::Bytes(bytes) if bytes.len() <= MAX_NAME => Some(bytes),
            _ => None,
        }
    }

    /// A string's bytes, which are charged to the budget.
    fn bytes_to_copy(&mut self, id: Id) -> Outcome<&[u8]> {
        let Object::Bytes(bytes) = &self.objects[id] else {
            return Err("the pickle has no string where one is wanted".into());
        };
        let left = self.copy_budget.checked_sub(bytes.len());
        self.copy_budget = left.ok_or("the pickle would expand to many times its size")?;
        Ok(bytes)
    }

    /// The items of a short sequence, such as the arguments of a call.
    fn tuple(&self, id: Id) -> Outcome<Vec<Id>> {
        match self.get(id) {
            Object::Sequence(items) if items.len() <= MAX_RANK => collect(items.iter().copied()),
            _ => Err(DAMAGED.into()),
        }
    }

    /// A shape, or a list of axes.
    fn sizes(&self, id: Id) -> Outcome<Vec<usize>> {
        let size = |item: Id| match self.get(item) {
            Object::Integer(size) => usize::try_from(*size).map_err(|_| DAMAGED.into()),
            _ => Err(DAMAGED.into()),
        };
        self.tuple(id)?.into_iter().map(size).collect()
    }
}
