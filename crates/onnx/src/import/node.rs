//! An ONNX node, as a rule reads it. An attribute that the rule does not read is an error.

use std::cell::RefCell;
use std::collections::HashMap;

use demitasse_ops::compose::{Builder, Val, op};
use demitasse_proto::onnx::{AttributeProto, NodeProto};
use demitasse_proto::{Argument, OperatorDef};
use demitasse_runtime::{Error, Fact, Result};
use demitasse_tensor::{DType, Tensor};

use super::tensors::{self, ExternalData};

pub(super) struct Node<'b> {
    pub builder: &'b Builder,
    pub kind: String,
    pub domain: String,
    pub opset: i64,
    /// Those that are left out at the end do not count.
    pub output_count: usize,
    external: &'b ExternalData<'b>,
    inputs: Vec<Option<Val<'b>>>,
    /// The type of each input, as it was before 16-bit floats were widened.
    declared_types: Vec<Option<DType>>,
    /// The 16-bit type that float32 results are narrowed to.
    narrow_type: Option<DType>,
    /// The outputs that the rule has given a type of their own.
    output_types: RefCell<HashMap<usize, DType>>,
    is_output_named: Vec<bool>,
    unread: RefCell<Vec<AttributeProto>>,
    outputs: RefCell<Vec<Option<Val<'b>>>>,
}

impl<'b> Node<'b> {
    pub fn new(
        builder: &'b Builder,
        opset: i64,
        external: &'b ExternalData<'b>,
        inputs: Vec<Option<Val<'b>>>,
        proto: NodeProto,
    ) -> Self {
        let output_count = proto.output.iter().rposition(|name| !name.is_empty()).map_or(1, |last| last + 1);
        let outputs = vec![None; output_count].into();
        Self {
            builder,
            kind: proto.op_type.unwrap_or_default(),
            domain: proto.domain.unwrap_or_default(),
            opset,
            output_count,
            external,
            declared_types: inputs.iter().map(|input| input.as_ref()?.fact().dtype).collect(),
            narrow_type: None,
            output_types: RefCell::default(),
            is_output_named: proto.output.iter().map(|name| !name.is_empty()).collect(),
            inputs,
            unread: proto.attribute.into(),
            outputs,
        }
    }

    /// Makes float32 of the 16-bit floats among the inputs. If the first is one, float32 results get its type.
    pub fn widen_inputs(&mut self) -> Result<()> {
        if self.declared_types.contains(&Some(DType::String)) {
            return Err(Error::unsupported("it reads strings, but only numbers can be imported"));
        }
        let narrow = |value: &Val<'b>| value.fact().dtype.filter(|dtype| matches!(dtype, DType::F16 | DType::BF16));
        self.narrow_type = self.optional(0).as_ref().and_then(narrow);
        for value in self.inputs.iter_mut().flatten().filter(|value| narrow(value).is_some()) {
            *value = value.cast(DType::F32);
        }
        Ok(())
    }

    /// The type that an input has in the file.
    pub fn declared_type(&self, position: usize) -> Result<DType> {
        let input = self.input(position)?;
        Ok(self.declared_types[position].unwrap_or_else(|| input.dtype()))
    }

    /// Refuses an optional input that the rule has no use for.
    pub fn refuse_input(&self, position: usize, name: &str) -> Result<()> {
        match self.optional(position) {
            Some(_) => Err(Error::unsupported(format!("its input {name:?} cannot be imported"))),
            None => Ok(()),
        }
    }

    /// Refuses a flag if it is set.
    pub fn refuse_flag(&self, name: &str) -> Result<()> {
        if self.flag(name) {
            return Err(Error::unsupported(format!("it sets {name:?}, which cannot be imported")));
        }
        Ok(())
    }

    pub fn optional(&self, position: usize) -> Option<Val<'b>> {
        self.inputs.get(position).copied().flatten()
    }

    pub fn input(&self, position: usize) -> Result<Val<'b>> {
        self.optional(position).ok_or_else(|| Error::new(format!("its input {position} is missing")))
    }

    /// All inputs, of which there is at least one.
    pub fn inputs(&self) -> Result<Vec<Val<'b>>> {
        (0..self.inputs.len().max(1)).map(|position| self.input(position)).collect()
    }

    /// All inputs, with an empty vector for each that is left out before a later one.
    pub fn inputs_with_gaps(&self) -> Vec<Val<'b>> {
        let count = self.inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        self.inputs[..count].iter().map(|input| input.unwrap_or_else(|| self.builder.nothing())).collect()
    }

    pub fn set(&self, output: usize, value: Val<'b>) {
        if let Some(slot) = self.outputs.borrow_mut().get_mut(output) {
            *slot = Some(value);
        }
    }

    pub fn has_output(&self, output: usize) -> bool {
        self.is_output_named.get(output) == Some(&true)
    }

    /// Has an output converted to this type, whatever the type of the first input.
    pub fn set_type(&self, output: usize, dtype: DType) {
        self.output_types.borrow_mut().insert(output, dtype);
    }

    /// States all outputs, of which there is at least one, and returns the first.
    pub fn set_all(&self, values: &[Val<'b>]) -> Val<'b> {
        values.iter().enumerate().for_each(|(output, &value)| self.set(output, value));
        values[0]
    }

    pub fn finish(self) -> Result<Vec<Option<Val<'b>>>> {
        let unread: Vec<_> = self.unread.into_inner().into_iter().filter_map(|attribute| attribute.name).collect();
        if !unread.is_empty() {
            return Err(Error::unsupported(format!("its attributes {unread:?} cannot be imported")));
        }
        let types = self.output_types.into_inner();
        let convert = |(output, value): (usize, Option<Val<'b>>)| {
            let value = value?;
            let narrow_type = if value.is(DType::F32) { self.narrow_type } else { None };
            Some(types.get(&output).copied().or(narrow_type).map_or(value, |dtype| value.cast(dtype)))
        };
        Ok(self.outputs.into_inner().into_iter().enumerate().map(convert).collect())
    }

    fn take<T>(&self, name: &str, wanted: &str, read: impl FnOnce(AttributeProto) -> Option<T>) -> Option<T> {
        let position = self.unread.borrow().iter().position(|attribute| attribute.name.as_deref() == Some(name))?;
        let value = read(self.unread.borrow_mut().remove(position));
        if value.is_none() {
            self.builder.fail(Error::new(format!("its attribute {name:?} is not {wanted}")));
        }
        value
    }

    /// Accepts attributes that cannot change the result here.
    pub fn ignore(&self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.take(name, "", Some));
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        self.take(name, "an integer", |attribute| attribute.i)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.int(name).is_some_and(|value| value != 0)
    }

    pub fn float(&self, name: &str) -> Option<f32> {
        self.take(name, "a float", |attribute| attribute.f)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.take(name, "text", |attribute| String::from_utf8(attribute.s?).ok())
    }

    pub fn ints(&self, name: &str) -> Option<Vec<i64>> {
        self.take(name, "", |attribute| Some(attribute.ints))
    }

    pub fn floats(&self, name: &str) -> Option<Vec<f32>> {
        self.take(name, "", |attribute| Some(attribute.floats))
    }

    pub fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        self.take(name, "a tensor", |attribute| attribute.t)
            .map(|proto| tensors::read(proto, self.external))
            .transpose()
    }

    /// A sparse tensor, made dense.
    pub fn sparse_tensor(&self, name: &str) -> Result<Option<Tensor>> {
        self.take(name, "a sparse tensor", |attribute| attribute.sparse_tensor)
            .map(|proto| tensors::read_sparse(proto, self.external))
            .transpose()
    }

    pub fn value_type(&self, name: &str) -> Result<Option<Fact>> {
        self.take(name, "a type", |attribute| attribute.tp).as_ref().map(tensors::declared_type).transpose()
    }

    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        let undefined = i64::from(demitasse_proto::onnx::data_type::UNDEFINED);
        let code = self.int(name).filter(|&code| code != undefined);
        code.map(tensors::element_type).transpose()
    }

    /// Integers that were an attribute in earlier operator sets, and are an input now.
    pub fn list(&self, position: usize, name: &str) -> Option<Val<'b>> {
        self.optional(position).or_else(|| Some(self.builder.integers(&self.ints(name)?)))
    }

    /// An operator that has those of these attributes that are given as its arguments.
    pub fn passing(&self, kind: &str, names: &[&str]) -> OperatorDef {
        let argument = |name: &&str| {
            let AttributeProto { name, f, i, s, floats, ints, strings, .. } = self.take(name, "", Some)?;
            Some(Argument { name, f, i, s, floats, ints, strings, ..Argument::default() })
        };
        OperatorDef { arg: names.iter().filter_map(argument).collect(), ..op(kind) }
    }

    /// The names of the unread attributes that hold numbers or text, in the node's order.
    pub fn plain_attributes(&self) -> Vec<String> {
        let is_plain = |attribute: &&AttributeProto| attribute.t.is_none() && attribute.g.is_none();
        self.unread.borrow().iter().filter(is_plain).filter_map(|attribute| attribute.name.clone()).collect()
    }
}
