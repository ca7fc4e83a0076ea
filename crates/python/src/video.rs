//! The decoder of `VideoInput`, which is PyAV by way of `demitasse._video`.

use demitasse_ops::{FrameRequest, Video, VideoDecoder};
use demitasse_runtime::{Error, Result, fork};
use demitasse_tensor::Tensor;
use numpy::PyUntypedArray;
use pyo3::prelude::*;

use crate::array::tensor_from_array;
use crate::error::from_exception;

struct PyAv;

pub fn install() {
    demitasse_ops::install_video_decoder(&PyAv);
}

fn with_module<T: Send>(work: impl FnOnce(Bound<'_, PyModule>) -> PyResult<T> + Send) -> Result<T> {
    let attached = |py: Python<'_>| py.import("demitasse._video").and_then(work).map_err(from_exception);
    fork::idle(|| Python::try_attach(attached)).unwrap_or_else(|| Err(Error::new("Python is shutting down")))
}

/// The fields of `demitasse._video.Video`.
fn fields(video: &Video) -> (&str, &[u8], bool) {
    (&video.place, &video.bytes, video.is_path)
}

impl VideoDecoder for PyAv {
    fn measure(&self, videos: &[&Video], threads: usize) -> Result<Vec<[usize; 3]>> {
        let videos: Vec<_> = videos.iter().copied().map(fields).collect();
        with_module(|module| module.call_method1("measure", (videos, threads))?.extract())
    }

    fn decode(&self, requests: &[FrameRequest<'_>], threads: usize) -> Result<Vec<Tensor>> {
        let requests: Vec<_> = requests.iter().map(|each| (fields(each.video), &each.numbers, each.size)).collect();
        with_module(|module| {
            let arrays: Vec<Bound<'_, PyUntypedArray>> =
                module.call_method1("decode", (requests, threads))?.extract()?;
            arrays.iter().map(tensor_from_array).collect()
        })
    }
}
