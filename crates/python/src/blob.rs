//! `Blob`, and how values cross between Python and blobs.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use demitasse_proto::{BlobProto, DeviceOption, Message, TensorProto};
use demitasse_runtime::saved::{self, PlainString};
use demitasse_runtime::{self as runtime, Value, device};
use demitasse_tensor::{ByteString, Tensor, sharing};
use numpy::PyUntypedArray;
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::array::{Numbers, array_from_tensor, byte_string, tensor_from_array};
use crate::error::OrRaise;
use crate::gil::released;
use crate::tensor_view::TensorView;
use crate::torch;

/// A named slot in a workspace, which holds one value.
#[pyclass(frozen, module = "demitasse._native")]
pub struct Blob {
    pub name: String,
    pub blob: runtime::Blob,
}

#[pymethods]
impl Blob {
    /// Copies in an array, a string or a `TensorProto`, or shares a `torch.Tensor` from now on.
    #[pyo3(signature = (arg, device_option = None))]
    fn feed(&self, arg: &Bound<'_, PyAny>, device_option: Option<&Bound<'_, PyAny>>) -> PyResult<bool> {
        feed(&self.name, || self.blob.clone(), arg, device_option).map(|()| true)
    }

    /// A copy of the value.
    fn fetch<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        fetch(py, &self.name, &self.blob)
    }

    /// A `torch.Tensor` that shares the blob from now on, through any change of size or type.
    fn to_torch(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        torch::fetch(py, &self.name, &self.blob)
    }

    fn is_tensor(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(current_value(py, &self.blob)?.as_tensor().is_some())
    }

    /// Something that differs after each write to the tensor. `None` if writes can go unseen, or if it is no tensor.
    fn version(&self, py: Python<'_>) -> PyResult<Option<(u64, Vec<usize>)>> {
        if self.blob.may_be_external() {
            return Ok(None);
        }
        let value = current_value(py, &self.blob)?;
        let Some(tensor) = value.as_tensor() else { return Ok(None) };
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        Ok(sharing::version(tensor).map(|version| (hasher.hash_one(version), tensor.shape().to_vec())))
    }

    /// A view of the blob as a tensor. The first use of the view turns any other value into a tensor.
    fn tensor(&self) -> TensorView {
        TensorView::new(&self.name, &self.blob)
    }

    /// A view of the blob as a tensor. Fails if the blob holds anything else.
    fn as_tensor(&self, py: Python<'_>) -> PyResult<TensorView> {
        current_value(py, &self.blob)?.tensor(&self.name).or_raise()?;
        Ok(self.tensor())
    }

    /// A copy of a quantised tensor's integers, with their scale and zero point.
    fn fetch_quantized<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyUntypedArray>, f32, i32)> {
        match current_value(py, &self.blob)? {
            Value::Quantized(runtime::Quantized { integers, quantization }) => {
                Ok((array_from_tensor(py, &integers)?, quantization.scale, quantization.zero_point))
            }
            other => {
                Err(PyTypeError::new_err(format!("{:?} holds {other}, but a quantised tensor is wanted", self.name)))
            }
        }
    }

    /// Drops the value.
    fn reset(&self, py: Python<'_>) {
        py.detach(|| demitasse_runtime::fork::busy(|| self.blob.set(Value::Empty)));
        crate::release::run_pending(py);
    }

    /// The bytes of memory that the value takes.
    fn size_in_bytes(&self, py: Python<'_>) -> PyResult<usize> {
        let value = current_value(py, &self.blob)?;
        if let Some(string) = value.as_object::<PlainString>() {
            return Ok(string.0.len());
        }
        let tensor = value.tensor(&self.name).or_raise()?;
        let text: usize = tensor.as_slice::<ByteString>().unwrap_or_default().iter().map(Vec::len).sum();
        Ok(tensor.len() * tensor.dtype().size() + text)
    }

    /// The value as a serialized `BlobProto` of that name.
    fn serialize(&self, py: Python<'_>, name: &str) -> PyResult<Vec<u8>> {
        released(py, || self.blob.with_borrowed(|| Ok(saved::value_to_proto(name, &self.blob.read())?.encode())))
            .or_raise()
    }

    /// Takes the value of a serialized `BlobProto`.
    fn deserialize(&self, py: Python<'_>, serialized: &[u8]) -> PyResult<()> {
        let restore = || saved::value_from_proto(crate::registry(), BlobProto::decode(serialized)?);
        released(py, || self.blob.feed_value(restore()?)).or_raise()
    }
}

/// A clone of the blob's value. Any wait for the blob's lock is without the GIL.
pub fn current_value(py: Python<'_>, blob: &runtime::Blob) -> PyResult<Value> {
    if let Some(value) = blob.try_read()
        && !blob.may_be_external()
    {
        return Ok(value.clone());
    }
    // An external tensor's memory is only borrowed, so no clone may outlive the borrow.
    let read = || match &*blob.read() {
        Value::Tensor(tensor) if blob.may_be_external() => Ok(tensor.deep_copy()?.into()),
        value => Ok(value.clone()),
    };
    released(py, || blob.with_borrowed(read)).or_raise()
}

/// Copies `value` into a blob. `blob` is called only once the value has been accepted, so a refusal creates no blob.
pub fn feed(
    name: &str,
    blob: impl FnOnce() -> runtime::Blob,
    value: &Bound<'_, PyAny>,
    device_option: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    let py = value.py();
    let option = device_option.map(decode::<DeviceOption>).transpose()?;
    let device =
        device::device_of(option.as_ref()).map_err(|error| error.within(format_args!("{name:?}"))).or_raise()?;
    if device.is_gpu() && !torch::is_tensor(value)? {
        let value = convert(name, value)?;
        let blob = blob();
        return released(py, || blob.feed_value(device::moved(&value, device)?)).or_raise();
    }
    let Some(numbers) = value.cast::<PyUntypedArray>().ok().map(Numbers::of).transpose()?.flatten() else {
        if torch::is_tensor(value)? {
            return torch::feed(value, option.is_some().then_some(device), blob);
        }
        let value = convert(name, value)?;
        let blob = blob();
        return released(py, || blob.feed_value(value)).or_raise();
    };
    let blob = blob();
    // The usual case: the blob is free and its memory is its own, so that memory is used again.
    if let Some(Value::Tensor(tensor)) = blob.try_write().as_deref_mut()
        && !sharing::is_alias(tensor)
        && sharing::foreign_owner(tensor).is_none()
    {
        return numbers.copy_to(tensor);
    }
    let mut tensor = Tensor::default();
    numbers.copy_to(&mut tensor)?;
    released(py, || blob.feed(tensor)).or_raise()
}

fn convert(name: &str, value: &Bound<'_, PyAny>) -> PyResult<Value> {
    if let Ok(array) = value.cast::<PyUntypedArray>() {
        return Ok(tensor_from_array(array)?.into());
    }
    if let Ok(tensor) = value.cast::<crate::tensor::Tensor>() {
        return Ok(tensor.get().values().deep_copy().or_raise()?.into());
    }
    if let Some(string) = byte_string(value) {
        return Ok(Value::Object(Arc::new(PlainString(string?))));
    }
    let found = value.get_type().name()?;
    if found == "TensorProto" {
        return Ok(saved::tensor_from_proto(&decode::<TensorProto>(value)?).or_raise()?.into());
    }
    Err(PyRuntimeError::new_err(format!(
        "{name:?} was given a {found}, but takes an array, a tensor, a string or a TensorProto\nhelp: pass np.asarray(value)"
    )))
}

/// Reads a Python message, or its bytes.
fn decode<M: Message>(message: &Bound<'_, PyAny>) -> PyResult<M> {
    match message.cast::<PyBytes>() {
        Ok(bytes) => M::decode(bytes.as_bytes()).or_raise(),
        Err(_) => M::decode(message.call_method0(intern!(message.py(), "SerializeToString"))?.extract()?).or_raise(),
    }
}

/// A copy of a blob's value. As in Caffe2, a value that Python has no form for gives a description, in bytes.
pub fn fetch<'py>(py: Python<'py>, name: &str, blob: &runtime::Blob) -> PyResult<Bound<'py, PyAny>> {
    let value = current_value(py, blob)?;
    match (value.as_tensor(), value.as_object::<PlainString>()) {
        (Some(tensor), _) => Ok(array_from_tensor(py, tensor)?.into_any()),
        _ if matches!(value, Value::Quantized(_)) => {
            Err(PyTypeError::new_err(format!("{name:?} holds {value}\nhelp: fetch it with FetchInt8Blob")))
        }
        (_, Some(string)) => Ok(PyBytes::new(py, &string.0).into_any()),
        _ => Ok(PyBytes::new(py, format!("{name}, a blob that holds {value}.").as_bytes()).into_any()),
    }
}
