//! Turning predicted changes into boxes: from anchors in the first stage, and from proposals in the second.

use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Example, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Extents, Tensor};

use super::boxes::{
    Geometry, Regression, columns, floats, has_image_index, indexed_regions, ranked, region, top, write_rows,
};
use super::suppression::suppress;

#[derive(Arguments)]
struct GenerateProposals {
    #[default(0.0625)]
    spatial_scale: f32,
    #[name("pre_nms_topN")]
    #[default(6000)]
    candidates: i64,
    #[name("post_nms_topN")]
    #[default(300)]
    most: i64,
    #[default(0.7)]
    nms_thresh: f32,
    #[default(16.0)]
    min_size: f32,
    #[flatten]
    regression: Regression,
}

impl GenerateProposals {
    fn geometry(&self, anchors: &[Dim]) -> Result<Geometry> {
        let fits = anchors.len() == 2 && (anchors[1].may_equal(4) || anchors[1] == 5);
        ensure!(fits, "the anchors are {anchors:?}, but [count, 4] or [count, 5] is wanted");
        self.regression.geometry(anchors[1] == 5)
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let [scores, changes, images, anchors] = [0, 1, 2, 3].map(|input| call.input::<f32>(input));
        let scores = scores?;
        let changes = changes?;
        let images = images?;
        let anchors = anchors?;
        let geometry = self.geometry(call.dims(3)?)?;
        let &[batch, count, height, width] = scores.shape else {
            fail!("the scores must be [batch, anchors, height, width]")
        };
        let numbers = geometry.width();
        let cells = height * width;
        call.expect_shape(1, [batch, count * numbers, height, width])?;
        call.expect_shape(2, [batch, 3])?;
        call.expect_shape(3, [count, numbers])?;

        let mut rois = Vec::new();
        let mut kept_scores = Vec::new();
        let stride = self.spatial_scale.recip();
        for (image, info) in images.chunks(3).enumerate() {
            let scores = &scores[image * count * cells..][..count * cells];
            let propose = |index: usize| {
                let anchor = index / cells;
                let cell = index % cells;
                let mut start = region(&anchors[anchor * numbers..][..numbers]);
                let shift = [cell % width, cell / width].map(|steps| steps as f32 * stride);
                (0..if geometry.rotated { 2 } else { 4 }).for_each(|number| start[number] += shift[number % 2]);
                let first = (image * count + anchor) * numbers * cells + cell;
                let change =
                    std::array::from_fn(|number| if number < numbers { changes[first + number * cells] } else { 0.0 });
                (self.regression.apply(geometry, &start, &change, [info[1], info[0]]), scores[index])
            };
            let candidates = ranked(scores, self.candidates).into_iter().map(propose).filter(|(region, _)| {
                let [x, y, width, height] = geometry.measure(region);
                let least = self.min_size * info[2];
                width >= least && height >= least && x < info[1] && y < info[0]
            });
            let most = if self.most > 0 { self.most as usize } else { usize::MAX };
            for (region, score) in suppress(geometry, candidates, self.nms_thresh, most) {
                rois.extend([image as f32].iter().chain(&region[..numbers]));
                kept_scores.push(score);
            }
        }
        write_rows::<f32>(call, 0, Some(numbers + 1), &rois)?;
        write_rows(call, 1, None, &kept_scores)
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        let geometry = self.geometry(form.dims(3)?)?;
        geometry.check_onnx()?;
        let images = (0..form.size(form.dims(0)?[0])?).map(|image| self.onnx_image(form, geometry, image as i64));
        let (rois, scores): (Vec<_>, Vec<_>) = images.unzip();
        form.set(0, form.node("Concat", rois).with("axis", 0))?;
        form.set(1, form.node("Concat", scores).with("axis", 0))
    }

    fn onnx_image<'f, 'a>(&self, form: &'f Form<'a>, geometry: Geometry, image: i64) -> (Wire<'f, 'a>, Wire<'f, 'a>) {
        let [scores, changes, info] =
            [0, 1, 2].map(|input| form.input(input).combine("Gather", form.constant(Tensor::scalar(image))));
        let best = top(form, scores.reshape([-1]), self.candidates);
        let width = scores.sizes(2..3);
        let cells = scores.sizes(1..2).combine("Mul", scores.sizes(2..3));
        let cell = best[1].combine("Mod", cells).reshape([-1, 1]);
        let [x, y] = ["Mod", "Div"].map(|kind| cell.combine(kind, width).cast(DType::F32));
        let shifts = form
            .node("Concat", [x, y, x, y])
            .with("axis", 1)
            .combine("Mul", floats(form, &[self.spatial_scale.recip()]));
        let anchors = form.input(3).combine("Gather", best[1].combine("Div", cells)).combine("Add", shifts);
        let changes = changes.combine("Reshape", form.node("Concat", [form.integers([-1, 4]), cells]).with("axis", 0));
        let changes = changes.transpose(&[0, 2, 1]).reshape([-1, 4]).combine("Gather", best[1]);
        let limits = columns(form, info, &[1, 0]);
        let boxes = self.regression.onnx(form, anchors, changes, limits);

        let wide = geometry.widened(form, boxes);
        let near = columns(form, boxes, &[0, 1]);
        let size = columns(form, wide, &[2, 3]).combine("Sub", near);
        let is_large =
            size.combine("GreaterOrEqual", columns(form, info, &[2]).combine("Mul", floats(form, &[self.min_size])));
        let is_inside = near.combine("Add", size.combine("Mul", floats(form, &[0.5]))).combine("Less", limits);
        let both = is_large.combine("And", is_inside);
        let passes = columns(form, both, &[0]).combine("And", columns(form, both, &[1])).reshape([-1]);
        let [boxes, wide, scores] = [boxes, wide, best[0]].map(|rows| rows.combine("Compress", passes).with("axis", 0));

        let most = form.integers([if self.most > 0 { self.most } else { i32::MAX.into() }]);
        let inputs = [wide.reshape([1, -1, 4]), scores.reshape([1, 1, -1]), most, floats(form, &[self.nms_thresh])];
        let kept = columns(form, form.node("NonMaxSuppression", inputs), &[2]).reshape([-1]);
        let index = form.constant(Tensor::scalar(image as f32));
        (
            form.node("Pad", [boxes.combine("Gather", kept), form.integers([0, 1, 0, 0]), index]),
            scores.combine("Gather", kept),
        )
    }
}

#[derive(Arguments)]
struct BBoxTransform {
    #[default(vec![1.0; 4])]
    weights: Vec<f32>,
    #[default(true)]
    apply_scale: bool,
    #[default(false)]
    rotated: bool,
    #[flatten]
    regression: Regression,
}

impl BBoxTransform {
    fn geometry(&self, changes: &[Dim], images: &[Dim]) -> Result<Geometry> {
        ensure!(self.weights.len() == 4, "the weights are {:?}, but four are wanted", self.weights);
        ensure!(images.len() == 2 && images[1].may_equal(3), "im_info is {images:?}, but [images, 3] is wanted");
        let geometry = self.regression.geometry(self.rotated)?;
        let fits = changes.len() == 2 && changes[1].known().is_none_or(|size| size % geometry.width() == 0);
        ensure!(fits, "the deltas are {changes:?}, but [boxes, {} * classes] is wanted", geometry.width());
        Ok(geometry)
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let changes = call.input::<f32>(1)?;
        let images = call.input::<f32>(2)?;
        let geometry = self.geometry(changes.shape.dims(), images.shape.dims())?;
        let numbers = geometry.width();
        let row = changes.shape[1];
        let regions = indexed_regions(call, 0, numbers, images.shape[0])?;
        let mut counts = vec![0f32; images.shape[0]];
        call.expect_shape(1, [regions.len(), row])?;
        let results = call.output::<f32>(0, changes.shape)?;
        for (position, (image, mut start)) in regions.into_iter().enumerate() {
            let scale = images[3 * image + 2];
            let limits = [1, 0].map(|side| (images[3 * image + side] / scale + 0.5).trunc());
            start[..4].iter_mut().for_each(|number| *number /= scale);
            for (result, change) in
                results[position * row..][..row].chunks_mut(numbers).zip(changes[position * row..].chunks(numbers))
            {
                let mut change = region(change);
                change.iter_mut().zip(&self.weights).for_each(|(number, weight)| *number /= weight);
                result.copy_from_slice(&self.regression.apply(geometry, &start, &change, limits)[..numbers]);
                if self.apply_scale {
                    result[..4].iter_mut().for_each(|number| *number *= scale);
                }
            }
            counts[image] += 1.0;
        }
        write_rows(call, 1, None, &counts)
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        self.geometry(form.dims(1)?, form.dims(2)?)?.check_onnx()?;
        let row = form.size(form.dims(1)?[1])? as i64;
        let rois = form.input(0);
        let (images, boxes) = if has_image_index(&[Dim::UNKNOWN, form.size(form.dims(0)?[1])?.into()], 4)? {
            (columns(form, rois, &[0]).cast(DType::I64), columns(form, rois, &[1, 2, 3, 4]))
        } else {
            (columns(form, rois, &[0]).cast(DType::I64).combine("Mul", form.integers([0])), rois)
        };
        let info = form.input(2).combine("Gather", images);
        let scale = columns(form, info, &[2]);
        let limits =
            columns(form, info, &[1, 0]).combine("Div", scale).combine("Add", floats(form, &[0.5])).apply("Floor");
        let changes = form.input(1).reshape([-1, row / 4, 4]).combine("Div", floats(form, &self.weights));
        let results = self.regression.onnx(form, boxes.reshape([-1, 1, 4]).combine("Div", scale), changes, limits);
        form.set(0, (if self.apply_scale { results.combine("Mul", scale) } else { results }).reshape([-1, row]))?;

        let [zero, one] = [0i64, 1].map(|value| form.constant(Tensor::scalar(value)));
        let matches = images.combine("Equal", form.node("Range", [zero, form.input(2).sizes(0..1).reshape([]), one]));
        form.set(1, matches.cast(DType::F32).combine("ReduceSum", form.integers([0])).with("keepdims", 0))
    }
}

pub(crate) fn register(ops: &Registry) {
    let two_images = |example: Example| example.values(&[2, 3], &[60f32, 70.0, 1.0, 50.0, 80.0, 2.0]);
    let maps = move |example: Example, numbers: usize| {
        two_images(example.floats(&[2, 2, 3, 4]).between(&[2, 2 * numbers, 3, 4], -0.5, 0.5))
    };
    ops.declare::<GenerateProposals>(
        "Moves each anchor at each cell by its deltas, and keeps the best that overlap little.",
    )
    .alias("GenerateProposalsCPP")
    .inputs("scores, deltas, im_info, anchors")
    .outputs("rois, roi_scores")
    .shape(|op, facts| {
        let anchors = facts.dims(3)?;
        op.geometry(anchors)?;
        facts.set(0, DType::F32, [Dim::UNKNOWN, anchors[1] + Dim::ONE])?;
        facts.set(1, DType::F32, [Dim::UNKNOWN])
    })
    .run(GenerateProposals::run)
    .onnx(GenerateProposals::onnx)
    .example(move |example| {
        let anchors = maps(example, 4).values(&[2, 4], &[-8f32, -8.0, 23.0, 23.0, -16.0, 0.0, 31.0, 15.0]);
        anchors.with("pre_nms_topN", 20).with("post_nms_topN", 9).with("nms_thresh", 0.3).with("min_size", 10)
    })
    .example(move |example| {
        maps(example, 5).values(&[2, 5], &[8f32, 8.0, 32.0, 32.0, 0.0, 8.0, 8.0, 48.0, 16.0, 45.0])
    });

    ops.declare::<BBoxTransform>(
        "Moves each box by each class's deltas, and cuts it to its image. Also counts each image's boxes.",
    )
    .inputs("rois, deltas, im_info")
    .outputs("boxes, counts?")
    .shape(|op, facts| {
        op.geometry(facts.dims(1)?, facts.dims(2)?)?;
        facts.set_like(0, 1)?;
        facts.set(1, DType::F32, &facts.dims(2)?[..1])
    })
    .run(BBoxTransform::run)
    .onnx(BBoxTransform::onnx)
    .example(move |example| {
        let rois = example.values(&[2, 5], &[0f32, 5.0, 8.0, 40.0, 55.0, 1.0, 30.0, 10.0, 70.0, 44.0]);
        two_images(rois.floats(&[2, 8])).with("weights", [10f32, 10.0, 5.0, 5.0]).outputs(2)
    })
    .example(move |example| {
        two_images(example.values(&[1, 4], &[3f32, 4.0, 30.0, 20.0]).floats(&[1, 4]))
            .with("legacy_plus_one", false)
            .outputs(2)
    });
}
