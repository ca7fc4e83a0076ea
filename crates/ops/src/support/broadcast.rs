//! Both kinds of broadcast, and the walk over tensors that are broadcast to one shape.

use std::ops::Range;

use demitasse_kernels::{parallel_chunks_mut, vectorized};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Result, ensure, fail};
use demitasse_tensor::{Dim, Dims, Extents, Number};
use smallvec::SmallVec;

use crate::support::axes::resolve_axis;
use crate::support::inputs::expect_dtype;
use crate::support::roles::Image;
use crate::support::wide::{widened, write_narrowed};

/// How a binary operator lines up its inputs: as NumPy does, or with `broadcast=1` as early Caffe2 did.
///
/// There, the second input matches a run of the first one's dimensions that starts at `axis` or else ends at the last.
#[derive(Arguments)]
pub struct Broadcast {
    #[default(false)]
    broadcast: bool,
    #[default(-1)]
    axis: i64,
    axis_str: Option<String>,
    #[default("NCHW")]
    order: String,
}

/// The shapes of two inputs and of their result, padded with ones to one rank.
#[allow(missing_docs)]
pub struct Aligned {
    pub a: Dims,
    pub b: Dims,
    pub result: Dims,
}

impl Broadcast {
    /// Lines up two shapes. As in Caffe2, an axis counts only with `broadcast`.
    pub fn align(&self, a: &[Dim], b: &[Dim]) -> Result<Aligned> {
        if self.broadcast {
            return self.align_legacy(a, b);
        }
        align_numpy(a, b)
    }

    pub(crate) fn align_legacy(&self, a: &[Dim], b: &[Dim]) -> Result<Aligned> {
        let mut padded = Dims::from_elem(Dim::ONE, a.len());
        let may_be_scalar = b.len() > a.len() && b.iter().all(|size| size.may_equal(1));
        if b.volume() != 1 && !may_be_scalar {
            ensure!(b.len() <= a.len(), "with broadcast=1, {b:?} cannot have more dimensions than {a:?}");
            let first = match (self.axis, &self.axis_str) {
                (-1, None) => a.len() - b.len(),
                (-1, Some(letter)) => match self.order.find(letter.as_str()) {
                    Some(axis) if letter.len() == 1 => axis,
                    _ => fail!("axis_str is {letter:?}, but must be one letter of {:?}", self.order),
                },
                (axis, None) => resolve_axis(axis, a.len())?,
                _ => fail!("axis and axis_str are both given, but only one may be"),
            };
            for (axis, &size) in (first..).zip(b).filter(|(_, size)| **size != 1) {
                let fits = a.get(axis).is_some_and(|wanted| wanted.may_equal(size));
                ensure!(fits, "the shape {b:?} does not match {a:?} from axis {first}");
                padded[axis] = size;
            }
        }
        Ok(Aligned { a: a.into(), b: padded, result: a.into() })
    }

    /// Whether the inputs line up as in early Caffe2, and not as in NumPy.
    pub fn is_legacy(&self) -> bool {
        self.broadcast
    }

    /// The other input's value for each channel of the image, if it is a constant that varies along no other axis.
    pub(crate) fn per_channel(&self, image: &Image<'_>) -> Option<Vec<f32>> {
        let aligned = self.align(image.operands.shape(0)?.dims(), image.operands.shape(1)?.dims()).ok()?;
        let dims = if image.position == 0 { aligned.b } else { aligned.a };
        match image.operands.constant(1 - image.position)? {
            &[value] => Some(vec![value; image.channels()]),
            values => (dims[image.order.channel_axis(dims.len())] == values.len()).then(|| values.to_vec()),
        }
    }

    /// `change` of each value of [`Self::per_channel`], if the image is the first input.
    pub(crate) fn second_per_channel(&self, image: &Image<'_>, change: fn(f32) -> f32) -> Option<Vec<f32>> {
        if image.position != 0 {
            return None;
        }
        Some(self.per_channel(image)?.into_iter().map(change).collect())
    }

    /// The second input of an ONNX form, reshaped so that NumPy's rule lines it up in the same way.
    pub(crate) fn second_input<'f, 'a>(&self, form: &'f Form<'a>) -> Result<Wire<'f, 'a>> {
        if !self.broadcast {
            return Ok(form.input(1));
        }
        let given = form.dims(1)?;
        let wanted = self.align_legacy(form.dims(0)?, form.dims(1)?)?.b;
        let ones = |dims: &[Dim]| -> Vec<i64> { (0..dims.len()).filter(|&i| dims[i] == 1).map(|i| i as i64).collect() };
        if wanted.ends_with(given) && wanted[..wanted.len() - given.len()].volume() == 1 {
            return Ok(form.input(1));
        }
        Ok([("Squeeze", ones(given)), ("Unsqueeze", ones(&wanted))]
            .into_iter()
            .filter(|(_, axes)| !axes.is_empty())
            .fold(form.input(1), |wire, (kind, axes)| wire.combine(kind, form.integers(axes))))
    }
}

pub(crate) fn align_numpy(a: &[Dim], b: &[Dim]) -> Result<Aligned> {
    let rank = a.len().max(b.len());
    let pad = |dims: &[Dim]| -> Dims {
        std::iter::repeat_n(Dim::ONE, rank - dims.len()).chain(dims.iter().copied()).collect()
    };
    let mut aligned = Aligned { a: pad(a), b: pad(b), result: Dims::new() };
    for (&x, &y) in aligned.a.iter().zip(&aligned.b) {
        aligned.result.push(match (x.known(), y.known()) {
            _ if x == y => x,
            (Some(1), _) | (None, Some(0 | 2..)) => y,
            (_, Some(1)) | (Some(_), None) => x,
            (None, None) => Dim::UNKNOWN,
            _ => fail!("the shapes {a:?} and {b:?} cannot be broadcast together"),
        });
    }
    Ok(aligned)
}

/// Walks a row-major tensor in runs, together with `N` operands that are broadcast to its shape.
///
/// Within a run, each operand either moves along with it or stays on one element.
pub(crate) struct Walk<const N: usize> {
    /// The size of each loop and the operands' strides in it, innermost first.
    loops: SmallVec<[(usize, [usize; N]); 4]>,
}

impl<const N: usize> Walk<N> {
    /// Plans the walk. All shapes have known sizes and the same rank, and an operand's size is either the full size or
    /// one.
    pub(crate) fn new(full: &[Dim], operands: [&[Dim]; N]) -> Self {
        let mut loops = SmallVec::<[(usize, [usize; N]); 4]>::new();
        let mut passed = [1; N];
        for (axis, size) in
            full.iter().map(|size| size.known().unwrap_or(0)).enumerate().rev().filter(|(_, size)| *size != 1)
        {
            let strides: [usize; N] = std::array::from_fn(|i| if operands[i][axis] == 1 { 0 } else { passed[i] });
            match loops.last_mut() {
                Some((inner, before)) if (0..N).all(|i| strides[i] == before[i] * *inner) => *inner *= size,
                _ => loops.push((size, strides)),
            }
            (0..N).filter(|&i| strides[i] != 0).for_each(|i| passed[i] *= size);
        }
        if loops.is_empty() {
            loops.push((1, [1; N]));
        }
        Self { loops }
    }

    /// Calls `visit` with each run within `range`, and each operand's elements there: as many, or a single one.
    pub(crate) fn runs(&self, range: Range<usize>, mut visit: impl FnMut(Range<usize>, [Range<usize>; N])) {
        let (length, steps) = self.loops[0];
        let mut start = range.start;
        while start < range.end {
            let mut rest = start;
            let mut offsets = [0; N];
            for (size, strides) in &self.loops {
                (0..N).for_each(|i| offsets[i] += rest % size * strides[i]);
                rest /= size;
            }
            let count = (length - start % length).min(range.end - start);
            visit(
                start..start + count,
                std::array::from_fn(|i| offsets[i]..offsets[i] + if steps[i] == 0 { 1 } else { count }),
            );
            start += count;
        }
    }
}

/// Writes `function` of the two inputs' elements, lined up by `rule`, to the first output.
///
/// The inputs are of one type, which may be narrower than `T`. If `U` is `T`, the output is of that type too.
pub(crate) fn combine<T: Number, U: Number>(
    rule: &Broadcast,
    call: &Call<'_>,
    function: impl Fn(T, T) -> U + Sync,
) -> Result<()> {
    combine_runs(rule, call, &|a: &[T], b: &[T], result: &mut [U]| {
        vectorized(
            #[inline(always)]
            || match (a, b) {
                (&[a], _) if b.len() > 1 => result.iter_mut().zip(b).for_each(|(y, &b)| *y = function(a, b)),
                (_, &[b]) => result.iter_mut().zip(a).for_each(|(y, &a)| *y = function(a, b)),
                _ => result.iter_mut().zip(a).zip(b).for_each(|((y, &a), &b)| *y = function(a, b)),
            },
        );
    })
}

type RunKernel<'a, T, U> = &'a (dyn Fn(&[T], &[T], &mut [U]) + Sync);

/// [`combine`] with a function of whole runs. Each operand is as long as the result, or is a single element.
pub(crate) fn combine_runs<T: Number, U: Number>(
    rule: &Broadcast,
    call: &Call<'_>,
    kernel: RunKernel<'_, T, U>,
) -> Result<()> {
    expect_dtype(call, 1, call.dtype(0)?)?;
    let dtype = if U::DTYPE == T::DTYPE { call.dtype(0)? } else { U::DTYPE };
    let a_tensor = widened::<T>(call, 0)?;
    let b_tensor = widened::<T>(call, 1)?;
    let a = a_tensor.as_slice::<T>()?;
    let b = b_tensor.as_slice::<T>()?;
    if a_tensor.shape() == b_tensor.shape() && rule.axis == -1 && rule.axis_str.is_none() {
        return write_narrowed(call, 0, dtype, a_tensor.shape(), |result| {
            parallel_chunks_mut(result, 1, 2, |range, result| kernel(&a[range.clone()], &b[range], result));
            Ok(())
        });
    }
    let aligned = rule.align(a_tensor.shape().dims(), b_tensor.shape().dims())?;
    write_narrowed(call, 0, dtype, &aligned.result, |result| {
        let walk = Walk::new(&aligned.result, [&aligned.a, &aligned.b]);
        parallel_chunks_mut(result, 1, 2, |range, result| {
            let first = range.start;
            walk.runs(range, |run, [in_a, in_b]| {
                kernel(&a[in_a], &b[in_b], &mut result[run.start - first..run.end - first])
            });
        });
        Ok(())
    })
}

/// The reverse of broadcasting: sums `source`, of the shape `full`, over the axes where `reduced` has a one.
pub(crate) fn sum_to<T: Number>(source: &[T], full: &[Dim], target: &mut [T], reduced: &[Dim]) {
    target.fill(T::default());
    Walk::new(full, [reduced]).runs(0..source.len(), |run, [within]| match &mut target[within] {
        [total] => *total = total.plus(pairwise_sum(&source[run])),
        totals => totals.iter_mut().zip(&source[run]).for_each(|(total, &value)| *total = total.plus(value)),
    });
}

/// A sum whose rounding error grows with the logarithm of the length.
pub(crate) fn pairwise_sum<T: Number>(values: &[T]) -> T {
    const LANES: usize = 8;
    if values.len() > 64 * LANES {
        let (left, right) = values.split_at(values.len() / 2);
        return pairwise_sum(left).plus(pairwise_sum(right));
    }
    let (groups, rest) = values.as_chunks::<LANES>();
    let lanes =
        groups.iter().fold([T::default(); LANES], |lanes, group| std::array::from_fn(|i| lanes[i].plus(group[i])));
    lanes.iter().chain(rest).fold(T::default(), |total, &value| total.plus(value))
}
