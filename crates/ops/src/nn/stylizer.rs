//! The first and last operators of the mobile style-transfer models.

use demitasse_runtime::{Call, Fact, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Extents};

use crate::support::axes::Order;
use crate::support::roles::DeclareRoles;

const COLORS: usize = 3;
const WITH_ALPHA: usize = 4;

/// The shape of images in the other order, once their `from` channels have become `to`.
fn converted(dims: &[Dim], order: Order, from: usize, to: usize) -> Result<Dims> {
    let fits = dims.len() == 4 && dims[order.channel_axis(4)].may_equal(from);
    ensure!(fits, "the shape is {dims:?}, but {order:?} images with {from} channels are wanted");
    let (batch, _, sizes) = order.split(dims)?;
    let other = if order == Order::Nchw { Order::Nhwc } else { Order::Nchw };
    Ok(other.join(batch, to.into(), sizes))
}

fn mean<'a>(call: &Call<'a>) -> Result<&'a [f32]> {
    let mean = call.input::<f32>(1)?.data;
    ensure!(mean.len() == COLORS, "{:?} has {} values, but {COLORS} are wanted", call.name(1), mean.len());
    Ok(mean)
}

fn preprocess(call: &Call<'_>) -> Result<()> {
    let x = call.input::<u8>(0)?;
    let mean = mean(call)?;
    let y = call.output::<f32>(0, converted(x.shape.dims(), Order::Nhwc, WITH_ALPHA, COLORS)?)?;
    let pixels = (x.shape[1] * x.shape[2]).max(1);
    for (index, plane) in y.chunks_mut(pixels).enumerate() {
        let image = &x[index / COLORS * pixels * WITH_ALPHA..];
        let color = index % COLORS;
        plane
            .iter_mut()
            .zip(image.chunks(WITH_ALPHA))
            .for_each(|(y, pixel)| *y = f32::from(pixel[color]) - mean[color]);
    }
    Ok(())
}

fn deprocess(call: &Call<'_>) -> Result<()> {
    let x = call.input::<f32>(0)?;
    let mean = mean(call)?;
    let y = call.output::<u8>(0, converted(x.shape.dims(), Order::Nchw, COLORS, WITH_ALPHA)?)?;
    let pixels = (x.shape[2] * x.shape[3]).max(1);
    y.fill(u8::MAX);
    for (index, plane) in x.chunks(pixels).enumerate() {
        let image = &mut y[index / COLORS * pixels * WITH_ALPHA..];
        let color = index % COLORS;
        image.chunks_mut(WITH_ALPHA).zip(plane).for_each(|(pixel, x)| pixel[color] = (x + mean[color]) as u8);
    }
    Ok(())
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>(
        "PackedInt8BGRANHWCToNCHWCStylizerPreprocess",
        "Turns BGRA bytes into planes of floats, less `mean`. As in Caffe2 off ARM phones, `noise_std` adds no noise.",
    )
    .inputs("X, mean")
    .shape(|_, facts| facts.set(0, DType::F32, converted(facts.dims(0)?, Order::Nhwc, WITH_ALPHA, COLORS)?))
    .run(|_, call| preprocess(call))
    .expects(|_, _| Some(Fact::new(DType::U8, [Dim::UNKNOWN, Dim::UNKNOWN, Dim::UNKNOWN, WITH_ALPHA.into()])))
    .onnx(|_, form| {
        let colors = form.input(0).cast(DType::F32).combine("Gather", form.integers(0..COLORS as i64)).with("axis", 3);
        form.set(0, Order::Nhwc.to_onnx(colors.combine("Sub", form.input(1).reshape([-1])), 4))
    })
    .example(|example| example.between(&[2, 2, 3, 4], 0.0, 255.0).cast(DType::U8).floats(&[3]));

    ops.declare_as::<()>(
        "BRGNCHWCToPackedInt8BGRAStylizerDeprocess",
        "Adds `mean` to planes of floats, and truncates them to opaque BGRA bytes.",
    )
    .inputs("X, mean")
    .shape(|_, facts| facts.set(0, DType::U8, converted(facts.dims(0)?, Order::Nchw, COLORS, WITH_ALPHA)?))
    .run(|_, call| deprocess(call))
    .onnx(|_, form| {
        let colors = Order::Nhwc.restore(form.input(0), 4).combine("Add", form.input(1).reshape([-1]));
        let black = form.scalar(0)?;
        let white = form.scalar(u8::MAX)?;
        let opaque = form.node("Pad", [colors, form.integers([0, 0, 0, 0, 0, 0, 0, 1]), white]);
        form.set(0, form.node("Clip", [opaque, black, white]).cast(DType::U8))
    })
    .example(|example| example.between(&[2, 3, 2, 3], -40.0, 300.0).floats(&[3]));
}
