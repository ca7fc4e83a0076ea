//! The last step of a detector: the best boxes of each class, up to a limit for each image.

use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, Error, Example, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Extents};

use super::boxes::{Geometry, Region, columns, floats, ranked, region, top, write_rows};
use super::suppression::{soften, suppress};

#[derive(Arguments)]
struct BoxWithNMSLimit {
    #[default(0.05)]
    score_thresh: f32,
    #[default(0.3)]
    nms: f32,
    #[default(100)]
    detections_per_im: i64,
    #[default(false)]
    soft_nms_enabled: bool,
    #[default("linear")]
    soft_nms_method: String,
    #[default(0.5)]
    soft_nms_sigma: f32,
    #[default(0.001)]
    soft_nms_min_score_thres: f32,
    #[default(false)]
    rotated: bool,
    #[default(false)]
    cls_agnostic_bbox_reg: bool,
    #[default(true)]
    input_boxes_include_bg_cls: bool,
    #[default(true)]
    output_classes_include_bg_cls: bool,
    #[default(true)]
    legacy_plus_one: bool,
}

struct Detection {
    class: usize,
    score: f32,
    region: Region,
    /// The detection's position among its image's rows.
    row: usize,
}

impl BoxWithNMSLimit {
    fn geometry(&self) -> Geometry {
        Geometry::new(self.rotated, self.legacy_plus_one)
    }

    /// The column of a class's scores, and the position of its box. Class 0 is the background, and is never detected.
    fn positions(&self, class: usize) -> (usize, usize) {
        let column = class - usize::from(!self.input_boxes_include_bg_cls);
        (column, if self.cls_agnostic_bbox_reg { 0 } else { column })
    }

    /// The numbers of classes and of boxes in a row.
    fn row_sizes(&self, scores: &[Dim], boxes: &[Dim]) -> Result<(Dim, Dim)> {
        let is_matrix = |dims: &[Dim]| dims.len() >= 2 && dims[2..].volume().may_equal(1);
        ensure!(
            is_matrix(scores) && is_matrix(boxes) && !(scores[1] == 0),
            "the scores {scores:?} and the boxes {boxes:?} must be matrices"
        );
        let each = if self.cls_agnostic_bbox_reg {
            Dim::ONE
        } else {
            scores[1].map(|classes| Some(classes - usize::from(!self.input_boxes_include_bg_cls)))
        };
        let wanted = [scores[0], each * self.geometry().width().into()];
        ensure!(
            boxes[0].may_equal(wanted[0]) && boxes[1].may_equal(wanted[1]),
            "the boxes are {boxes:?}, but {wanted:?} is wanted"
        );
        Ok((scores[1], each))
    }

    /// One image's detections, by class and then best first.
    fn detect(&self, scores: &[f32], classes: usize, boxes: &[f32]) -> Result<Vec<Detection>> {
        let geometry = self.geometry();
        let rows = scores.len() / classes;
        let mut found = Vec::new();
        if rows == 0 {
            return Ok(found);
        }
        for class in 1..classes {
            let (column, position) = self.positions(class);
            let numbers = geometry.width();
            let mut candidates: Vec<_> = (0..rows)
                .filter(|row| scores[row * classes + column] > self.score_thresh)
                .map(|row| {
                    (
                        region(&boxes[row * boxes.len() / rows + position * numbers..][..numbers]),
                        (scores[row * classes + column], row),
                    )
                })
                .collect();
            let least = self.soft_nms_min_score_thres;
            let kept = match self.soft_nms_method.as_str() {
                _ if !self.soft_nms_enabled => {
                    candidates.sort_by(|a, b| b.1.0.total_cmp(&a.1.0));
                    suppress(geometry, candidates.into_iter(), self.nms, usize::MAX)
                }
                "linear" => {
                    soften(geometry, candidates, |overlap| if overlap > self.nms { 1.0 - overlap } else { 1.0 }, least)
                }
                "gaussian" => {
                    soften(geometry, candidates, |overlap| (-overlap * overlap / self.soft_nms_sigma).exp(), least)
                }
                other => fail!("soft_nms_method is {other:?}, but \"linear\" or \"gaussian\" is wanted"),
            };
            found.extend(kept.into_iter().map(|(region, (score, row))| Detection { class, score, region, row }));
        }
        let mut is_kept = vec![false; found.len()];
        ranked(&found.iter().map(|each| each.score).collect::<Vec<_>>(), self.detections_per_im)
            .into_iter()
            .for_each(|i| is_kept[i] = true);
        Ok(found.into_iter().zip(is_kept).filter_map(|(each, is_kept)| is_kept.then_some(each)).collect())
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let scores = call.input::<f32>(0)?;
        let boxes = call.input::<f32>(1)?;
        self.row_sizes(scores.shape.dims(), boxes.shape.dims())?;
        let rows = scores.shape[0];
        let classes = scores.shape[1];
        let row = boxes.shape[1];
        let splits = if call.input_count() == 3 { call.tensor(2)?.to_f64s()? } else { vec![rows as f64] };
        let fits = splits.iter().all(|&count| count >= 0.0 && count.fract() == 0.0)
            && splits.iter().sum::<f64>() == rows as f64;
        ensure!(fits, "the images' counts {splits:?} must add up to the {rows} boxes");

        let mut all = Vec::new();
        let mut counts = Vec::new();
        let mut class_counts = vec![0; splits.len() * classes];
        let mut first = 0;
        for (image, count) in splits.into_iter().map(|count| count as usize).enumerate() {
            let found = self.detect(
                &scores[first * classes..][..count * classes],
                classes,
                &boxes[first * row..][..count * row],
            )?;
            found.iter().for_each(|each| class_counts[image * classes + each.class] += 1);
            counts.push(found.len() as f32);
            all.extend(found);
            first += count;
        }
        let numbers = self.geometry().width();
        let shift = usize::from(!self.output_classes_include_bg_cls);
        write_rows(call, 0, None, &all.iter().map(|each| each.score).collect::<Vec<_>>())?;
        write_rows(
            call,
            1,
            Some(numbers),
            &all.iter().flat_map(|each| &each.region[..numbers]).copied().collect::<Vec<_>>(),
        )?;
        write_rows(call, 2, None, &all.iter().map(|each| (each.class - shift) as f32).collect::<Vec<_>>())?;
        write_rows(call, 3, None, &counts)?;
        write_rows(call, 4, None, &all.iter().map(|each| each.row as i32).collect::<Vec<_>>())?;
        write_rows::<i32>(call, 5, Some(classes), &class_counts)
    }

    /// The ONNX form. ONNX suppresses one set of boxes for all classes, so each class is passed as an image of its own.
    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        self.geometry().check_onnx()?;
        if self.soft_nms_enabled || (form.input_count() == 3 && form.size(form.dims(2)?.volume())? != 1) {
            return Err(Error::unsupported("soft suppression, and batches of several images, have no ONNX form"));
        }
        let (classes, each) = self.row_sizes(form.dims(0)?, form.dims(1)?)?;
        let classes = form.size(classes)?;
        let each = form.size(each)? as i64;
        let (score_columns, box_positions): (Vec<_>, Vec<_>) = (1..classes)
            .map(|class| self.positions(class))
            .map(|(column, position)| (column as i64, position as i64))
            .unzip();
        let scores = columns(form, form.input(0).apply("Flatten"), &score_columns).transpose(&[1, 0]);
        let boxes =
            form.input(1).reshape([-1, each, 4]).transpose(&[1, 0, 2]).combine("Gather", form.integers(box_positions));
        let chosen = form.node(
            "NonMaxSuppression",
            [
                self.geometry().widened(form, boxes),
                scores.combine("Unsqueeze", form.integers([1])),
                form.integers([i32::MAX.into()]),
                floats(form, &[self.nms]),
                floats(form, &[self.score_thresh]),
            ],
        );
        let chosen = columns(form, chosen, &[0, 2]);
        let best = top(form, scores.combine("GatherND", chosen), self.detections_per_im)[1];
        let chosen =
            chosen.combine("Gather", best.combine("TopK", best.apply("Shape")).with("largest", 0).outputs(2)[0]);
        let class = columns(form, chosen, &[0]).combine("Add", form.integers([1]));
        let shift = form.integers([(!self.output_classes_include_bg_cls).into()]);
        let class_counts = class
            .combine("Equal", form.integers(0..classes as i64))
            .cast(DType::I32)
            .combine("ReduceSum", form.integers([0]));
        form.set(0, scores.combine("GatherND", chosen))?;
        form.set(1, boxes.combine("GatherND", chosen))?;
        form.set(2, class.combine("Sub", shift).reshape([-1]).cast(DType::F32))?;
        form.set(3, chosen.sizes(0..1).cast(DType::F32))?;
        form.set(4, columns(form, chosen, &[1]).reshape([-1]).cast(DType::I32))?;
        form.set(5, class_counts)
    }
}

pub(crate) fn register(ops: &Registry) {
    let inputs = |example: Example| {
        let boxes = [[0f32, 0.0, 9.0, 9.0], [1.0, 1.0, 9.0, 9.0], [20.0, 20.0, 30.0, 30.0], [5.0, 0.0, 25.0, 9.0]];
        example.between(&[4, 3], 0.0, 1.0).values(&[4, 12], boxes.map(|each| [each; 3]).as_flattened().as_flattened())
    };
    ops.declare::<BoxWithNMSLimit>("Suppresses overlapping boxes within each class, and keeps each image's best.")
        .inputs("scores, boxes, counts?")
        .outputs("scores, boxes, classes, counts?, rows?, class_counts?")
        .shape(|op, facts| {
            let (classes, _) = op.row_sizes(facts.dims(0)?, facts.dims(1)?)?;
            let images = if facts.input_count() == 3 { facts.dims(2)?.volume() } else { Dim::ONE };
            [0, 2].into_iter().try_for_each(|output| facts.set(output, DType::F32, [Dim::UNKNOWN]))?;
            facts.set(1, DType::F32, [Dim::UNKNOWN, op.geometry().width().into()])?;
            facts.set(3, DType::F32, [images])?;
            facts.set(4, DType::I32, [Dim::UNKNOWN])?;
            facts.set(5, DType::I32, [images, classes])
        })
        .run(BoxWithNMSLimit::run)
        .onnx(BoxWithNMSLimit::onnx)
        .example(move |example| inputs(example).with("detections_per_im", 4).outputs(6))
        .example(move |example| inputs(example).with("score_thresh", 2).outputs(6))
        .example(move |example| inputs(example).values(&[2], &[3f32, 1.0]).with("soft_nms_enabled", true).outputs(4));
}
