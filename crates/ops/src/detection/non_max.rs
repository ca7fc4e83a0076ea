//! ONNX's `NonMaxSuppression`.

use demitasse_kernels::parallel_chunks_mut;
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, filled_vec};

use super::boxes::{Geometry, Region};
use super::suppression::suppress_if;
use crate::support::imported::{declare_onnx, given_inputs, is_given};
use crate::support::inputs::single_integer;
use crate::support::ordering::ascending;

#[derive(Arguments)]
struct NonMaxSuppression {
    /// Whether a box is its centre and its size. Otherwise it is any two opposite corners.
    #[default(false)]
    center_point_box: bool,
}

impl NonMaxSuppression {
    fn region(&self, values: &[f32]) -> Region {
        let [a, b, c, d] = [0, 1, 2, 3].map(|index| values[index]);
        if self.center_point_box {
            [a - c / 2.0, b - d / 2.0, a + c / 2.0, b + d / 2.0, 0.0]
        } else {
            [a.min(c), b.min(d), a.max(c), b.max(d), 0.0]
        }
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let boxes = call.input::<f32>(0)?;
        let scores = call.input::<f32>(1)?;
        let &[images, classes, count] = scores.shape else {
            fail!("the scores are {}, but [images, classes, boxes] is wanted", call.describe(1))
        };
        call.expect_shape(0, [images, count, 4])?;
        let most = if is_given(call, 2) { single_integer(&call.integers(2)?, "the most boxes of a class")? } else { 0 };
        let most = usize::try_from(most).unwrap_or(0);
        let most_overlap = if is_given(call, 3) { call.scalar::<f32>(3)? } else { 0.0 };
        ensure!(
            (0.0..=1.0).contains(&most_overlap),
            "the threshold of overlap is {most_overlap}, but must be from 0 to 1"
        );
        let least_score = if is_given(call, 4) { Some(call.scalar::<f32>(4)?) } else { None };

        let geometry = Geometry::new(false, false);
        let select = |list: usize| -> Vec<usize> {
            let scores = &scores[list * count..][..count];
            let boxes = &boxes[list / classes * count * 4..];
            let passes = |&index: &usize| least_score.is_none_or(|least| scores[index] > least);
            let mut ranked: Vec<_> = (0..count).filter(passes).collect();
            ranked.sort_by(|&a, &b| ascending(scores[b], scores[a]));
            let candidates = ranked.into_iter().map(|index| (self.region(&boxes[4 * index..]), index));
            // Two boxes without area have the overlap NaN, and are both kept.
            let kept = suppress_if(|a, b| geometry.overlap(a, b) > most_overlap, candidates, most);
            kept.into_iter().map(|(_, index)| index).collect()
        };
        let mut kept = filled_vec(if count == 0 { 0 } else { images * classes }, Vec::new())?;
        parallel_chunks_mut(&mut kept, 1, 64 * count, |lists, kept| {
            kept.iter_mut().zip(lists).for_each(|(kept, list)| *kept = select(list));
        });

        let mut rows = Vec::new();
        for (list, indices) in kept.iter().enumerate() {
            rows.extend(indices.iter().flat_map(|&index| [list / classes, list % classes, index].map(|n| n as i64)));
        }
        call.output(0, [rows.len() / 3, 3])?.copy_from_slice(&rows);
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    declare_onnx::<NonMaxSuppression>(ops, "NonMaxSuppression", "boxes, scores, most?, overlap?, least_score?")
        .shape(|_, facts| facts.set(0, DType::I64, [Dim::UNKNOWN, 3.into()]))
        .run(NonMaxSuppression::run)
        .onnx(|op, form| {
            form.set(
                0,
                form.node("NonMaxSuppression", given_inputs(form)).with("center_point_box", op.center_point_box),
            )
        })
        .example(|e| e.floats(&[2, 9, 4]).floats(&[2, 3, 9]).values(&[1], &[4i64]).values(&[1], &[0.1f32]))
        .example(|e| {
            let e = e.between(&[1, 9, 4], 1.0, 3.0).floats(&[1, 2, 9]).values(&[1], &[9i64]);
            e.values(&[1], &[0.3f32]).values(&[1], &[-0.5f32]).with("center_point_box", true)
        });
}
