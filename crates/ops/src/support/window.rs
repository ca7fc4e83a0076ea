//! The arguments that describe a sliding window, in all their spellings.

use demitasse_kernels::{Axis, Window};
use demitasse_proto::Argument;
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Error, FromArgument, Result, ensure, fail};
use demitasse_tensor::{Dim, Dims};
use smallvec::{SmallVec, smallvec};

use crate::support::axes::Order;

/// The largest value of an argument or a size. Caffe2 holds them in 32 bits, and within this no coordinate overflows.
const LARGEST: usize = 1 << 30;

pub(crate) type Sizes = SmallVec<[usize; 6]>;

/// How the padding is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LegacyPad {
    Explicit,
    Valid,
    /// Pads so that the output's size is the input's over the stride, rounded up. An odd amount has its larger half
    /// last.
    Same,
    /// Caffe's pooling, which rounds the output's size up, as long as the last window starts inside the image.
    Caffe,
}

impl FromArgument for LegacyPad {
    const KIND: &'static str = "0 (none), 1 (VALID), 2 (SAME) or 3 (CAFFE_LEGACY_POOLING)";

    fn read(argument: &Argument) -> Option<Self> {
        [Self::Explicit, Self::Valid, Self::Same, Self::Caffe].get(usize::read(argument)?).copied()
    }
}

/// The arguments of a window. A list takes precedence over a single value, and that over the values for height and
/// width, which count only if all of them are given.
#[derive(Arguments)]
pub struct WindowArguments {
    /// The position of the channels in the images and the weights.
    #[default(Order::Nchw)]
    pub order: Order,
    kernels: Vec<usize>,
    kernel: Option<usize>,
    kernel_h: Option<usize>,
    kernel_w: Option<usize>,
    strides: Vec<usize>,
    stride: Option<usize>,
    stride_h: Option<usize>,
    stride_w: Option<usize>,
    dilations: Vec<usize>,
    dilation: Option<usize>,
    dilation_h: Option<usize>,
    dilation_w: Option<usize>,
    pads: Vec<usize>,
    pad: Option<usize>,
    pad_t: Option<usize>,
    pad_l: Option<usize>,
    pad_b: Option<usize>,
    pad_r: Option<usize>,
    #[default(LegacyPad::Explicit)]
    pub(crate) legacy_pad: LegacyPad,
}

/// `count` values from the first spelling that is given, if any is.
pub(crate) fn spelled(
    name: &str,
    count: usize,
    list: &[usize],
    single: Option<usize>,
    separate: &[Option<usize>],
) -> Result<Option<Sizes>> {
    let values = match (list, single) {
        ([_, ..], _) => Some(Sizes::from_slice(list)),
        (_, Some(value)) => Some(smallvec![value; count]),
        _ => separate.iter().copied().collect(),
    };
    if let Some(values) = &values {
        ensure!(values.len() == count, "the {name} are {values:?}, but this input needs {count} of them");
        ensure!(values.iter().all(|&value| value <= LARGEST), "the {name} are {values:?}, but {LARGEST} is the most");
    }
    Ok(values)
}

impl WindowArguments {
    pub(crate) fn kernels(&self, rank: usize) -> Result<Option<Sizes>> {
        spelled("kernels", rank, &self.kernels, self.kernel, &[self.kernel_h, self.kernel_w])
    }

    /// Whether any stride, dilation or pad differs from its default.
    pub(crate) fn moves(&self) -> bool {
        let differs = |list: &[usize], single: Option<usize>, pair: [Option<usize>; 2], default: usize| {
            let pair = pair[0].zip(pair[1]).map(<[usize; 2]>::from);
            list.iter().chain(&single).chain(pair.iter().flatten()).any(|&value| value != default)
        };
        differs(&self.strides, self.stride, [self.stride_h, self.stride_w], 1)
            || differs(&self.dilations, self.dilation, [self.dilation_h, self.dilation_w], 1)
            || differs(&self.pads, self.pad, [self.pad_t, self.pad_b], 0)
            || differs(&[], None, [self.pad_l, self.pad_r], 0)
    }

    /// The window along each spatial axis, for a kernel of these sizes.
    pub(crate) fn slides(&self, kernels: &[usize]) -> Result<Slides> {
        let rank = kernels.len();
        if !(1..=3).contains(&rank) {
            return Err(Error::unsupported(format!("the input has {rank} spatial dimensions, but 1 to 3 are wanted")));
        }
        let strides = spelled("strides", rank, &self.strides, self.stride, &[self.stride_h, self.stride_w])?;
        let dilations =
            spelled("dilations", rank, &self.dilations, self.dilation, &[self.dilation_h, self.dilation_w])?;
        let pads = spelled("pads", 2 * rank, &self.pads, self.pad, &[self.pad_t, self.pad_l, self.pad_b, self.pad_r])?;
        let automatic = matches!(self.legacy_pad, LegacyPad::Valid | LegacyPad::Same);
        ensure!(!automatic || pads.is_none(), "pads are given, but legacy_pad VALID and SAME choose their own");

        let at =
            |values: &Option<Sizes>, index: usize, default| values.as_ref().map_or(default, |values| values[index]);
        let slide = |(axis, &kernel): (usize, &usize)| {
            let stride = at(&strides, axis, 1);
            let dilation = at(&dilations, axis, 1);
            ensure!(
                (1..=LARGEST).contains(&kernel) && stride > 0 && dilation > 0,
                "the kernel, stride and dilation are {kernel}, {stride} and {dilation}, but each must be positive"
            );
            let dilates = matches!(self.legacy_pad, LegacyPad::Explicit | LegacyPad::Valid);
            ensure!(dilates || dilation == 1, "the dilation is {dilation}, but this legacy_pad needs 1");
            let before = at(&pads, axis, 0);
            let after = match self.legacy_pad {
                LegacyPad::Caffe if before > 0 => (before + stride - 1).min(kernel - 1).max(before),
                LegacyPad::Caffe => stride - 1,
                _ => at(&pads, rank + axis, 0),
            };
            Ok(Slide {
                kernel,
                stride,
                dilation,
                pads: (self.legacy_pad != LegacyPad::Same).then_some([before, after]),
            })
        };
        kernels.iter().enumerate().map(slide).collect::<Result<_>>().map(Slides)
    }
}

/// A window along one axis, for an input of any size.
#[derive(Clone, Copy)]
pub(crate) struct Slide {
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The pads before and after, or `None` for [`LegacyPad::Same`].
    pub pads: Option<[usize; 2]>,
}

impl Slide {
    fn reach(&self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    fn axis(&self, input: usize) -> Result<Axis> {
        let Self { kernel, stride, dilation, pads } = *self;
        ensure!(input <= LARGEST, "the size {input} is too large");
        let Some([before, after]) = pads else {
            // As in Caffe2, a stride that exceeds the kernel makes the padding negative.
            let output = input.div_ceil(stride);
            let needed = (output * stride + kernel) as isize - (stride + input) as isize;
            return Ok(Axis { input, output, kernel, stride, dilation, pad: needed / 2 });
        };
        let padded = input + before + after;
        let reach = self.reach();
        let Some(room) = padded.checked_sub(reach) else {
            fail!("the window spans {reach} values, but the input has only {input}, or {padded} with its padding")
        };
        Ok(Axis { input, output: room / stride + 1, kernel, stride, dilation, pad: before as isize })
    }

    /// The pads before and after an input of this size. A negative one crops.
    pub(crate) fn signed_pads(&self, input: usize) -> Result<[i64; 2]> {
        let axis = self.axis(input)?;
        let total = (axis.output * self.stride + self.reach()) as i64 - (self.stride + input) as i64;
        Ok(self.pads.map_or([axis.pad as i64, total - axis.pad as i64], |pads| pads.map(|pad| pad as i64)))
    }

    /// Cuts off what [`LegacyPad::Same`] skips at both ends of an axis of any size. ONNX's own SAME never crops.
    fn crop_for_same<'f, 'a>(&self, form: &'f Form<'a>, x: Wire<'f, 'a>, axis: usize) -> Wire<'f, 'a> {
        let number = |value: usize| form.integers([value as i64]);
        let size = x.sizes(axis..axis + 1);
        let past_last_start = size.combine("Sub", number(1)).combine("Mod", number(self.stride));
        let excess = past_last_start.combine("Sub", number(self.kernel - 1)).combine("Max", number(0));
        let start = excess.combine("Div", number(2));
        let end = size.combine("Sub", excess).combine("Add", start);
        form.node("Slice", [x, start, end, number(axis)])
    }

    fn output(&self, input: Dim) -> Result<Dim> {
        if let Some(size) = input.known() {
            return Ok(self.axis(size)?.output.into());
        }
        let padding = self.pads.map_or(self.reach() - 1, |[before, after]| before + after);
        let offset = (padding + self.stride) as i64 - self.reach() as i64;
        Ok(input.offset_and_divide(offset, self.stride))
    }
}

/// A window along all spatial axes.
pub(crate) struct Slides(pub SmallVec<[Slide; 3]>);

impl Slides {
    pub(crate) fn output(&self, input: &[Dim]) -> Result<Dims> {
        self.0.iter().zip(input).map(|(slide, &size)| slide.output(size)).collect()
    }

    pub(crate) fn window(&self, input: &[usize]) -> Result<Window> {
        let axes = self.0.iter().zip(input).map(|(slide, &size)| slide.axis(size));
        Ok(Window::new(&axes.collect::<Result<SmallVec<[Axis; 3]>>>()?))
    }

    /// The window between sizes that are both given. The slides must have explicit pads.
    pub(crate) fn window_between(&self, input: &[usize], output: &[usize]) -> Result<Window> {
        let mut axes = SmallVec::<[Axis; 3]>::new();
        for (&Slide { kernel, stride, dilation, pads }, (&input, &output)) in
            self.0.iter().zip(input.iter().zip(output))
        {
            ensure!(input.max(output) <= LARGEST, "the size {} is too large", input.max(output));
            axes.push(Axis { input, output, kernel, stride, dilation, pad: pads.unwrap_or_default()[0] as isize });
        }
        Ok(Window::new(&axes))
    }

    pub(crate) fn each(&self, value: impl Fn(&Slide) -> usize) -> Vec<usize> {
        self.0.iter().map(value).collect()
    }

    /// Adds a node of this `kind` that slides over `inputs[0]`, which has the channels first and these `sizes`.
    pub(crate) fn onnx<'f, 'a>(
        &self,
        form: &'f Form<'a>,
        kind: &str,
        mut inputs: Vec<Wire<'f, 'a>>,
        sizes: &[Dim],
    ) -> Result<Wire<'f, 'a>> {
        let finish = |node: Wire<'f, 'a>| {
            node.with("kernel_shape", self.each(|slide| slide.kernel)).with("strides", self.each(|slide| slide.stride))
        };
        let needs_size =
            |(slide, size): (&Slide, &Dim)| slide.pads.is_none() && slide.stride > 1 && size.known().is_none();
        if self.0.iter().zip(sizes).any(needs_size) {
            for (index, slide) in self.0.iter().enumerate().filter(|(_, slide)| slide.stride > slide.kernel) {
                inputs[0] = slide.crop_for_same(form, inputs[0], index + 2);
            }
            return Ok(finish(form.node(kind, inputs)).with("auto_pad", "SAME_UPPER"));
        }

        let mut pads = vec![0; 2 * sizes.len()];
        for (index, (slide, &size)) in self.0.iter().zip(sizes).enumerate() {
            let may_miss_image =
                !kind.starts_with("Conv") && slide.pads.is_some_and(|[_, after]| after >= slide.kernel);
            (pads[index], pads[sizes.len() + index]) = match slide.pads {
                Some([before, after]) if !may_miss_image => (before, after),
                None if slide.stride == 1 => ((slide.kernel - 1) / 2, slide.kernel / 2),
                None if slide.kernel == 1 && slide.stride == 2 => (0, 0),
                _ => {
                    let axis = slide.axis(form.size(size)?)?;
                    let after = ((axis.output * axis.stride + slide.reach()) as isize - axis.pad).max(0) as usize;
                    let after = after.saturating_sub(axis.stride + axis.input);
                    if may_miss_image && after >= slide.kernel {
                        return Err(Error::unsupported("ONNX has no pooling whose last window lies outside the image"));
                    }
                    if axis.pad < 0 {
                        let [start, end, axes] =
                            [-axis.pad as i64, i64::MAX, index as i64 + 2].map(|v| form.integers([v]));
                        inputs[0] = form.node("Slice", [inputs[0], start, end, axes]);
                    }
                    // The widest pad that ONNX allows gives the same windows at this size, and is right at others too.
                    (axis.pad.max(0) as usize, if may_miss_image { slide.kernel - 1 } else { after })
                }
            };
        }
        Ok(finish(form.node(kind, inputs)).with("pads", pads))
    }
}
