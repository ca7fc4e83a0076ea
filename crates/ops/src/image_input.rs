//! Reading images from a database.

use demitasse_runtime::{Error, Registry};

pub(crate) fn register(ops: &Registry) {
    ops.declare_as::<()>(
        "ImageInput",
        "Decodes a batch of images. Nets that have it can be built and edited, but not run.",
    )
    .inputs("reader?")
    .outputs("images, labels, more?...")
    .impure()
    .no_gradient()
    .run(|_, _| {
        Err(Error::unsupported("images cannot be decoded inside a net")
            .help("feed the images and labels, and cut this operator off with ExtractPredictorNet"))
    });
}
