//! Padding the borders of tensors, and moving blocks of pixels into the batch.

use demitasse_proto::Argument;
use demitasse_runtime::Port::{InGrad, OutGrad};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, FromArgument, Registry, Result, ensure, fail};
use demitasse_tensor::{Dim, Dims, Extents, by_size};

use crate::support::axes::Order;
use crate::support::imported::{declare_onnx, shape_or_rank};
use crate::support::resample::{PixelMap, expect_image};
use crate::support::roles::{DeclareRoles, Primitive};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Constant,
    Reflect,
    Edge,
    Wrap,
}

const MODES: [(&str, Mode); 4] =
    [("constant", Mode::Constant), ("reflect", Mode::Reflect), ("edge", Mode::Edge), ("wrap", Mode::Wrap)];

impl FromArgument for Mode {
    const KIND: &'static str = "\"constant\", \"reflect\", \"edge\" or \"wrap\"";

    fn read(argument: &Argument) -> Option<Self> {
        MODES.iter().find(|(name, _)| argument.s.as_deref() == Some(name.as_bytes())).map(|(_, mode)| *mode)
    }
}

impl Mode {
    /// The position that is read for one that may lie outside `0..size`, or `None` for the constant.
    fn source(self, position: i64, size: i64) -> Option<usize> {
        if (0..size).contains(&position) {
            return Some(position as usize);
        }
        let source = match self {
            Self::Constant => return None,
            Self::Edge => position.clamp(0, size - 1),
            Self::Wrap => position.rem_euclid(size),
            Self::Reflect => {
                let period = (2 * size - 2).max(1);
                let phase = position.rem_euclid(period);
                phase.min(period - phase)
            }
        };
        Some(source as usize)
    }

    /// The mode's name, if the operator set that is written has it.
    fn written_name(self, form: &Form<'_>) -> Result<&'static str> {
        if self == Self::Wrap {
            form.require_opset(19, "padding that wraps")?;
        }
        Ok(MODES[self as usize].0)
    }
}

/// The four borders, in any of the ways that they are given.
#[derive(Arguments)]
struct Borders {
    #[default(0)]
    pad: i32,
    pads: Vec<i64>,
    pad_t: Option<i32>,
    pad_l: Option<i32>,
    pad_b: Option<i32>,
    pad_r: Option<i32>,
}

impl Borders {
    /// The widths of the top, left, bottom and right borders.
    fn widths(&self) -> Result<[i64; 4]> {
        match self.pads[..] {
            [] => Ok([self.pad_t, self.pad_l, self.pad_b, self.pad_r].map(|side| side.unwrap_or(self.pad).into())),
            [top, left, bottom, right] if self.pads.iter().all(|&side| i32::try_from(side).is_ok()) => {
                Ok([top, left, bottom, right])
            }
            _ => fail!("pads is {:?}, but four widths are wanted", self.pads),
        }
    }

    /// The shape with the borders added, or with `sign` -1 taken off.
    fn apply(&self, dims: &[Dim], order: Order, sign: i64) -> Result<Dims> {
        expect_image(dims, 2)?;
        let widths = self.widths()?;
        let mut padded = Dims::from(dims);
        for (side, axis) in order.spatial_axes(4).enumerate() {
            let change = (sign * (widths[side] + widths[side + 2])) as isize;
            padded[axis] = dims[axis].map(|size| size.checked_add_signed(change));
            ensure!(
                padded[axis].known().is_some() || dims[axis].known().is_none(),
                "{dims:?} is too small for the borders {widths:?}"
            );
        }
        Ok(padded)
    }
}

#[derive(Arguments)]
struct PadImage {
    #[flatten]
    borders: Borders,
    #[default(Mode::Constant)]
    mode: Mode,
    #[default(0.0)]
    value: f32,
    #[default(Order::Nchw)]
    order: Order,
    #[default(0)]
    legacy_pad: i64,
}

impl PadImage {
    fn map(&self, old: &[Dim], new: &[Dim]) -> Result<PixelMap> {
        ensure!(self.legacy_pad == 0, "legacy_pad is {}, but the borders must be given explicitly", self.legacy_pad);
        let widths = self.borders.widths()?;
        let first = self.order.spatial_axes(4).start;
        let sizes = [first, first + 1].map(|axis| old[axis].known().unwrap_or(0) as i64);
        let fits = (0..4).all(|side| match self.mode {
            Mode::Constant => true,
            Mode::Reflect => widths[side] < sizes[side % 2],
            Mode::Edge | Mode::Wrap => sizes[side % 2] > 0,
        });
        ensure!(fits, "an image of {sizes:?} pixels is too small to fill the borders {widths:?}");
        let source = |axis: usize, index: usize| self.mode.source(index as i64 - widths[axis], sizes[axis]);
        PixelMap::new(self.order.spatial_axes(4), old, new, source)
    }
}

#[derive(Arguments)]
struct OnnxPad {
    #[default(Mode::Constant)]
    mode: Mode,
}

/// The shape with `pads` added, which lists the widths before each axis and then those after each.
fn padded_dims(dims: &[Dim], pads: &[i64]) -> Result<Dims> {
    ensure!(pads.len() == 2 * dims.len(), "there are {} pads, but {dims:?} needs two for each axis", pads.len());
    let mut padded = Dims::from(dims);
    for (axis, size) in padded.iter_mut().enumerate() {
        let change = pads[axis].saturating_add(pads[dims.len() + axis]) as isize;
        if change != 0 {
            let fits = size.known().is_none_or(|size| size.checked_add_signed(change).is_some());
            ensure!(fits, "the pads {pads:?} take more than there is from {dims:?}");
            *size = size.map(|size| size.checked_add_signed(change));
        }
    }
    Ok(padded)
}

impl OnnxPad {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let x = call.tensor(0)?;
        let pads = call.integers(1)?;
        let value = call.tensor(2)?;
        let is_one_value = value.dtype() == x.dtype() && value.len() == 1;
        ensure!(is_one_value, "the value is {value}, but one {} is wanted", x.dtype());
        let dims = padded_dims(call.dims(0)?, &pads)?;
        let y = call.output_tensor(0, x.dtype(), &dims)?;
        if y.is_empty() {
            return Ok(());
        }

        // A negative pad crops first, so that what it takes away is neither wrapped nor reflected.
        let (before, after) = pads.split_at(x.rank());
        let cropped = |pad: i64| pad.saturating_neg().max(0);
        let kept = |axis: usize| (x.shape()[axis] as i64 - cropped(before[axis])).saturating_sub(cropped(after[axis]));
        let can_fill = self.mode == Mode::Constant || (0..x.rank()).all(|axis| kept(axis) > 0);
        ensure!(can_fill, "an empty axis can be padded only with a constant");

        let is_padded = |&axis: &usize| before[axis] != 0 || after[axis] != 0;
        let first = (0..x.rank()).find(is_padded).unwrap_or(0);
        let end = (0..x.rank()).rfind(is_padded).map_or(0, |last| last + 1);
        let map = PixelMap::new(first..end, call.dims(0)?, &dims, |nth, index| {
            let axis = first + nth;
            let source = self.mode.source(index as i64 - before[axis].max(0), kept(axis))?;
            Some(source + cropped(before[axis]) as usize)
        })?;
        by_size!(x.dtype(), T => map.apply::<T>(x.bits()?, y.bits_mut()?, &value.bits()?[0]));
        Ok(())
    }
}

#[derive(Arguments)]
struct Blocks {
    #[flatten]
    borders: Borders,
    #[default(2)]
    block_size: usize,
    #[default(Order::Nchw)]
    order: Order,
}

impl Blocks {
    fn check(&self, dims: &[Dim]) -> Result<usize> {
        ensure!(self.order == Order::Nchw, "the order must be NCHW");
        ensure!(
            (1..1 << 16).contains(&self.block_size),
            "block_size is {}, but must be from 1 to 65535",
            self.block_size
        );
        expect_image(dims, 2).map(|()| self.block_size)
    }

    fn batched(&self, space: &[Dim]) -> Result<Dims> {
        let block = self.check(space)?;
        let mut dims = self.borders.apply(space, Order::Nchw, 1)?;
        ensure!(
            dims[2..].iter().all(|size| size.known().is_none_or(|size| size % block == 0)),
            "{dims:?} is not made of blocks of {block}"
        );
        dims[2..].iter_mut().for_each(|size| *size = size.map(|size| Some(size / block)));
        dims[0] = dims[0] * (block * block).into();
        Ok(dims)
    }

    fn spatial(&self, batch: &[Dim]) -> Result<Dims> {
        let block = self.check(batch)?;
        ensure!(
            batch[0].known().is_none_or(|size| size % (block * block) == 0),
            "the batch of {batch:?} is no multiple of {block} squared"
        );
        let dims = [
            batch[0].map(|size| Some(size / (block * block))),
            batch[1],
            batch[2] * block.into(),
            batch[3] * block.into(),
        ];
        self.borders.apply(&dims, Order::Nchw, -1)
    }

    /// Calls `visit` with each index of the batched tensor that lies inside the spatial one, and its index there.
    fn pairs(&self, space: &[usize], batch: &[usize], mut visit: impl FnMut(usize, usize)) -> Result<()> {
        let [top, left, ..] = self.borders.widths()?;
        let block = self.block_size;
        let planes = space[0] * space[1];
        for index in 0..batch.iter().product() {
            let plane = index / (batch[2] * batch[3]);
            let row = index / batch[3] % batch[2];
            let column = index % batch[3];
            let row = ((row * block + plane / planes / block) as i64 - top) as usize;
            let column = ((column * block + plane / planes % block) as i64 - left) as usize;
            if row < space[2] && column < space[3] {
                visit(index, (plane % planes * space[2] + row) * space[3] + column);
            }
        }
        Ok(())
    }

    fn run(&self, call: &Call<'_>, to_batch: bool) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let dims = if to_batch { self.batched(x.shape.dims())? } else { self.spatial(x.shape.dims())? };
        let y = call.output::<f32>(0, &dims)?;
        let shape = dims.sizes().unwrap_or_default();
        y.fill(0.0);
        if to_batch {
            self.pairs(x.shape, shape, |batch, space| y[batch] = x[space])
        } else {
            self.pairs(shape, x.shape, |batch, space| y[space] = x[batch])
        }
    }

    fn onnx_pads(&self, sign: i64) -> Result<[i64; 8]> {
        let [top, left, bottom, right] = self.borders.widths()?.map(|width| sign * width);
        Ok([0, 0, top, left, 0, 0, bottom, right])
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<PadImage>("Adds borders of `value`, of mirrored pixels or of the edge's. A negative width crops.")
        .shape_from(|op, dims| op.borders.apply(dims, op.order, 1))
        .keeps_channels()
        // Exporters put a `PadImage` that adds nothing before an average pooling.
        .primitive(|op, operands| {
            (op.borders.widths().ok()? == [0; 4] && operands.shape(0).is_some()).then_some(Primitive::Identity)
        })
        .run(|op, call| {
            let old = call.dims(0)?;
            let new = op.borders.apply(call.dims(0)?, op.order, 1)?;
            let x = call.input::<f32>(0)?;
            let y = call.output::<f32>(0, &new)?;
            op.map(old, &new)?.apply(&x, y, &op.value);
            Ok(())
        })
        .gradient_operator(&[OutGrad(0)], &[InGrad(0)])
        .onnx(|op, form| {
            let widths = op.borders.widths()?;
            let first = op.order.spatial_axes(4).start;
            let mut pads = [0; 8];
            pads[first..][..2].copy_from_slice(&widths[..2]);
            pads[first + 4..][..2].copy_from_slice(&widths[2..]);
            let padded = form.node("Pad", [form.input(0), form.integers(pads), form.scalar(op.value)?]);
            form.set(0, padded.with("mode", op.mode.written_name(form)?))
        })
        .example(|example| example.floats(&[1, 2, 2, 3]).with("pads", [1, 0, 2, -1]).with("value", 0.5))
        .example(|example| example.floats(&[2, 3, 3, 2]).with("pad", 2).with("mode", "reflect").with("order", "NHWC"))
        .example(|example| example.floats(&[1, 1, 2, 2]).with("pad_t", 3).with("pad_r", 1).with("mode", "edge"));

    ops.declare_as::<PadImage>("PadImageGradient", "Adds the gradient of each border pixel to the one that it shows.")
        .shape_from(|op, dims| op.borders.apply(dims, op.order, -1))
        .run(|op, call| {
            let old = op.borders.apply(call.dims(0)?, op.order, -1)?;
            op.map(&old, call.dims(0)?)?.backward(call, 0, &old)
        });

    declare_onnx::<OnnxPad>(ops, "Pad", "X, pads, value")
        .shape(|_, facts| shape_or_rank(facts, |facts| padded_dims(facts.dims(0)?, &facts.integers(1)?)))
        .run(OnnxPad::run)
        .onnx(|op, form| form.set(0, form.node("Pad", form.inputs()).with("mode", op.mode.written_name(form)?)))
        .example(|example| example.floats(&[2, 3]).values(&[4], &[1i64, -1, 0, 2]).floats(&[]))
        .example(|e| e.floats(&[1, 2, 4]).values(&[6], &[0i64, 0, 2, 0, 0, 1]).floats(&[]).with("mode", "reflect"));

    // ONNX moves blocks to and from the channels, so the batch and the channels trade places around that.
    const SWAP: &[usize] = &[1, 0, 2, 3];
    ops.declare_as::<Blocks>("SpaceToBatch", "Pads images, and makes one of each position in a `block_size` square.")
        .shape_from(Blocks::batched)
        .run(|op, call| op.run(call, true))
        .gradient(|gradient| gradient.add("BatchToSpace", &[OutGrad(0)], &[InGrad(0)]).map(drop))
        .onnx(|op, form| {
            let padded = form.input(0).combine("Pad", form.integers(op.onnx_pads(1)?));
            form.set(0, padded.transpose(SWAP).apply("SpaceToDepth").with("blocksize", op.block_size).transpose(SWAP))
        })
        .example(|example| example.floats(&[2, 2, 2, 4]).with("pad", 1));

    ops.declare_as::<Blocks>("BatchToSpace", "Undoes `SpaceToBatch`.")
        .shape_from(Blocks::spatial)
        .run(|op, call| op.run(call, false))
        .gradient(|gradient| gradient.add("SpaceToBatch", &[OutGrad(0)], &[InGrad(0)]).map(drop))
        .onnx(|op, form| {
            let padded =
                form.input(0).transpose(SWAP).apply("DepthToSpace").with("blocksize", op.block_size).transpose(SWAP);
            form.set(0, padded.combine("Pad", form.integers(op.onnx_pads(-1)?)))
        })
        .example(|example| example.floats(&[8, 1, 2, 3]).with("pad", 1));
}
