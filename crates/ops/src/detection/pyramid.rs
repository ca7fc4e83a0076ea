//! Feature pyramids: merging the proposals of all levels, and sending each to the level that suits its size.

use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Example, Inference, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Extents};

use super::boxes::{Geometry, columns, floats, ranked, region, top, write_rows};
use crate::support::indices::checked_index;
use crate::support::inputs::rows_of;
use crate::support::rows::accumulate;

/// The number of values in a region: an image's index and an upright box.
const ROI: usize = 5;
/// A margin that keeps a box of exactly a level's size from rounding down to the level below.
const SLACK: f32 = 1e-6;

#[derive(Arguments)]
struct Collect {
    #[default(2)]
    rpn_min_level: i32,
    #[default(6)]
    rpn_max_level: i32,
    #[name("rpn_post_nms_topN")]
    #[default(2000)]
    most: i64,
}

#[derive(Arguments)]
struct Distribute {
    #[default(224.0)]
    roi_canonical_scale: f32,
    #[default(4)]
    roi_canonical_level: i32,
    #[default(2)]
    roi_min_level: i32,
    #[default(5)]
    roi_max_level: i32,
    #[default(true)]
    legacy_plus_one: bool,
}

#[derive(Arguments)]
struct CollectAndDistribute {
    #[flatten]
    collect: Collect,
    #[flatten]
    distribute: Distribute,
}

fn rois<'a>(call: &Call<'a>, input: usize) -> Result<&'a [f32]> {
    let rois = call.input::<f32>(input)?;
    if rois.shape != [0] {
        call.expect_shape(input, [rois.len() / ROI, ROI])?;
    }
    Ok(rois.data)
}

/// Like [`rois`], but rows of four are boxes of the first image.
fn rois_or_boxes(call: &Call<'_>, input: usize) -> Result<Vec<f32>> {
    let boxes = call.input::<f32>(input)?;
    match boxes.shape {
        [_, 4] => Ok(boxes.chunks(4).flat_map(|corners| [0.0].iter().chain(corners)).copied().collect()),
        _ => Ok(rois(call, input)?.to_vec()),
    }
}

impl Collect {
    fn levels(&self, inputs: usize) -> Result<usize> {
        let levels = i64::from(self.rpn_max_level) - i64::from(self.rpn_min_level) + 1;
        ensure!(
            inputs as i64 == 2 * levels,
            "it has {inputs} inputs, but {levels} levels need boxes and scores for each"
        );
        Ok(inputs / 2)
    }

    fn run(&self, call: &Call<'_>) -> Result<Vec<f32>> {
        let levels = self.levels(call.input_count())?;
        let mut all = Vec::new();
        let mut scores = Vec::new();
        for level in 0..levels {
            all.extend(rois(call, level)?.chunks(ROI));
            scores.extend(call.input::<f32>(levels + level)?.data);
            ensure!(all.len() == scores.len(), "{:?} must have a score for each box", call.name(levels + level));
        }
        let best: Vec<_> = ranked(&scores, self.most).into_iter().flat_map(|index| all[index]).copied().collect();
        write_rows(call, 0, Some(ROI), &best).map(|()| best)
    }

    fn onnx<'f, 'a>(&self, form: &'f Form<'a>) -> Result<Wire<'f, 'a>> {
        let inputs = form.inputs();
        let levels = self.levels(form.input_count())?;
        let scores = form.node("Concat", inputs[levels..].iter().map(|scores| scores.reshape([-1]))).with("axis", 0);
        let best = form
            .node("Concat", inputs[..levels].to_vec())
            .with("axis", 0)
            .combine("Gather", top(form, scores, self.most)[1]);
        form.set(0, best).map(|()| best)
    }
}

impl Distribute {
    /// Checks that the outputs from `first` on are one for each level, and one more.
    fn levels(&self, first: usize, outputs: usize) -> Result<std::ops::RangeInclusive<i32>> {
        let wanted = first as i64 + i64::from(self.roi_max_level) - i64::from(self.roi_min_level) + 2;
        ensure!(
            outputs as i64 == wanted && self.roi_min_level <= self.roi_max_level,
            "it has {outputs} outputs, but its levels need {wanted}"
        );
        Ok(self.roi_min_level..=self.roi_max_level)
    }

    fn shape(&self, first: usize, facts: &mut Inference<'_>) -> Result<()> {
        let last = first + self.levels(first, facts.output_count())?.count();
        (0..last).try_for_each(|output| facts.set(output, DType::F32, [Dim::UNKNOWN, ROI.into()]))?;
        facts.set(last, DType::I32, [Dim::UNKNOWN])
    }

    fn run(&self, call: &Call<'_>, rois: &[f32], first: usize) -> Result<()> {
        let levels = self.levels(first, call.output_count())?;
        let geometry = Geometry::new(false, self.legacy_plus_one);
        let level_of = |roi: &[f32]| {
            let [.., width, height] = geometry.measure(&region(&roi[1..]));
            let level =
                self.roi_canonical_level as f32 + ((width * height).sqrt() / self.roi_canonical_scale + SLACK).log2();
            (level.floor() as i32).clamp(self.roi_min_level, self.roi_max_level)
        };
        let mut restore = vec![0; rois.len() / ROI];
        let mut next = 0;
        for (output, level) in (first..).zip(levels) {
            let mut own = Vec::new();
            for (position, roi) in rois.chunks(ROI).enumerate().filter(|(_, roi)| level_of(roi) == level) {
                own.extend_from_slice(roi);
                restore[position] = next;
                next += 1;
            }
            write_rows(call, output, Some(ROI), &own)?;
        }
        write_rows::<i32>(call, call.output_count() - 1, None, &restore)
    }

    fn onnx<'f, 'a>(&self, form: &'f Form<'a>, rois: Wire<'f, 'a>, first: usize) -> Result<()> {
        let number = |value: f32| floats(form, &[value]);
        let side = |far, near| {
            columns(form, rois, &[far])
                .combine("Sub", columns(form, rois, &[near]))
                .combine("Add", number(self.legacy_plus_one.into()))
        };
        let ratio =
            side(3, 1).combine("Mul", side(4, 2)).apply("Sqrt").combine("Div", number(self.roi_canonical_scale));
        let level = ratio.combine("Add", number(SLACK)).apply("Log").combine("Div", number(std::f32::consts::LN_2));
        let level = level.combine("Add", number(self.roi_canonical_level as f32)).apply("Floor").reshape([-1]);
        let level =
            level.combine("Max", number(self.roi_min_level as f32)).combine("Min", number(self.roi_max_level as f32));
        let mut order = Vec::new();
        for (output, own) in (first..).zip(self.levels(first, form.output_count())?) {
            let members = level.combine("Equal", number(own as f32)).apply("NonZero").reshape([-1]);
            form.set(output, rois.combine("Gather", members))?;
            order.push(members);
        }
        let order = form.node("Concat", order).with("axis", 0);
        let inverse = order.combine("TopK", order.apply("Shape")).with("largest", 0).outputs(2)[1];
        form.set(form.output_count() - 1, inverse.cast(DType::I32))
    }
}

pub(crate) fn register(ops: &Registry) {
    let boxes = |example: Example, sides: [f32; 2]| {
        example.values(&[2, ROI], sides.map(|side| [0.0, 5.0, 5.0, side, side]).as_flattened())
    };
    let two_levels = move |example: Example| {
        boxes(boxes(example, [500.0, 20.0]), [228.0, 130.0])
            .floats(&[2])
            .floats(&[2])
            .with("rpn_max_level", 3)
            .with("rpn_post_nms_topN", 3)
    };
    ops.declare_as::<Collect>("CollectRpnProposals", "The best proposals of all levels.")
        .inputs("rois..., scores...")
        .shape(|_, facts| facts.set(0, DType::F32, [Dim::UNKNOWN, ROI.into()]))
        .run(|op, call| op.run(call).map(drop))
        .onnx(|op, form| op.onnx(form).map(drop))
        .example(two_levels);

    ops.declare_as::<Distribute>(
        "DistributeFpnProposals",
        "The boxes of each level, and the order that restores them.",
    )
    .inputs("rois")
    .outputs("level_rois..., restore")
    .shape(|op, facts| op.shape(0, facts))
    .run(|op, call| op.run(call, &rois_or_boxes(call, 0)?, 0))
    .onnx(|op, form| {
        // A column of zeros goes in front, and stays only where there were four.
        let padded = form.input(0).combine("Pad", form.integers([0, 1, 0, 0]));
        op.onnx(form, columns(form, padded, &[-5, -4, -3, -2, -1]), 0)
    })
    .example(|example| example.values(&[2, 4], &[5f32, 5.0, 30.0, 30.0, 5.0, 5.0, 300.0, 300.0]).outputs(5))
    .example(move |example| boxes(example, [300.0, 30.0]).outputs(5));

    ops.declare_as::<CollectAndDistribute>(
        "CollectAndDistributeFpnRpnProposals",
        "`CollectRpnProposals`, and then `DistributeFpnProposals`.",
    )
    .inputs("rois..., scores...")
    .outputs("rois, level_rois..., restore")
    .shape(|op, facts| op.distribute.shape(1, facts))
    .run(|op, call| op.distribute.run(call, &op.collect.run(call)?, 1))
    .onnx(|op, form| op.distribute.onnx(form, op.collect.onnx(form)?, 1))
    .example(move |example| two_levels(example).outputs(6));

    ops.declare_as::<()>("BatchPermutation", "Puts the rows in the order that `indices` gives.")
        .inputs("X, indices")
        .shape(|(), facts| {
            facts.set_like(0, 0)?;
            let (rows, indices) = (rows_of(facts, 0)?, rows_of(facts, 1)?);
            ensure!(rows.may_equal(indices), "there are {indices} indices for {rows} rows");
            Ok(())
        })
        .run(|_, call| permute(call, [0, 1], |y, x, row, source| y[row].copy_from_slice(&x[source])))
        .gradient_operator(&[In(1), OutGrad(0)], &[InGrad(0)])
        .onnx_as("Gather")
        .example(|example| example.floats(&[3, 2]).values(&[3], &[2, 0, 1]));

    ops.declare_as::<()>("BatchPermutationGradient", "Puts the rows back.")
        .inputs("indices, dY")
        .shape_like(&[1])
        .run(|_, call| permute(call, [1, 0], |dx, dy, row, source| accumulate(&mut dx[source], &dy[row])));
}

type Rows = std::ops::Range<usize>;

/// Calls `visit` with the output, the input, and the elements of each row and of the row that its index names.
fn permute(call: &Call<'_>, [data, indices]: [usize; 2], visit: fn(&mut [f32], &[f32], Rows, Rows)) -> Result<()> {
    let x = call.input::<f32>(data)?;
    let rows = call.dims(data)?.get(..1).unwrap_or_default();
    call.expect_shape(indices, [rows.volume()])?;
    let indices = call.integers(indices)?;
    let y = call.output::<f32>(0, x.shape)?;
    let span = |row: usize| row * (x.len() / indices.len())..(row + 1) * (x.len() / indices.len());
    y.fill(0.0);
    for (row, &index) in indices.iter().enumerate() {
        visit(y, &x, span(row), span(checked_index(index, indices.len())?));
    }
    Ok(())
}
