//! What a model's ONNX file says of itself, as Python's dicts and lists.

use demitasse::{OnnxFile, Port};
use demitasse_runtime::Fact;
use demitasse_tensor::Dim;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// A size as a file declares it: a number or a name.
#[derive(IntoPyObject)]
enum Size {
    Number(usize),
    Name(String),
}

fn size(dim: &Dim) -> Option<Size> {
    if dim.is_symbolic() { Some(Size::Name(dim.to_string())) } else { dim.known().map(Size::Number) }
}

/// A name, a type, a shape, and whether it is a sequence and an optional.
type Declared = (String, Option<&'static str>, Option<Vec<Option<Size>>>, bool, bool);

fn declared(ports: &[(String, Fact)]) -> Vec<Declared> {
    let fields = |(name, fact): &(String, Fact)| {
        let port = Port::new(name, fact);
        let shape = fact.content().dims.as_ref().map(|dims| dims.iter().map(size).collect());
        (port.name, port.dtype.map(|dtype| dtype.name()), shape, port.is_sequence, port.is_optional)
    };
    ports.iter().map(fields).collect()
}

/// The fields of `demitasse._sources.OnnxFile`.
pub fn fields<'py>(py: Python<'py>, file: &OnnxFile) -> PyResult<Bound<'py, PyDict>> {
    let description = &file.description;
    let header = &description.header;
    let text = |field: &Option<String>| field.clone().unwrap_or_default();
    let metadata = PyDict::new(py);
    for entry in &header.metadata_props {
        metadata.set_item(text(&entry.key), text(&entry.value))?;
    }
    let fields = PyDict::new(py);
    fields.set_item("path", &file.path)?;
    fields.set_item("external_files", Vec::from_iter(&file.external_files))?;
    fields.set_item("metadata", metadata)?;
    fields.set_item("producer_name", text(&header.producer_name))?;
    fields.set_item("domain", text(&header.domain))?;
    fields.set_item("version", header.model_version)?;
    fields.set_item("description", text(&header.doc_string))?;
    fields.set_item("graph_name", text(&description.net.name))?;
    fields.set_item("graph_description", &description.graph_doc)?;
    fields.set_item("inputs", declared(&description.inputs))?;
    fields.set_item("inputs_with_defaults", declared(&description.inputs_with_defaults))?;
    fields.set_item("outputs", declared(&description.outputs))?;
    Ok(fields)
}
