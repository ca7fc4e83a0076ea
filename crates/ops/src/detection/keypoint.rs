//! Finding keypoints in heatmaps.

use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim};

/// The furthest that a fitted peak may lie from the best pixel, in pixels of the heatmap.
const LONGEST_STEP: f32 = 1.5;
const LEAST_CURVATURE: f32 = 1e-4;

#[derive(Arguments)]
struct HeatmapMaxKeypoint {
    #[default(false)]
    should_output_softmax: bool,
}

fn output_dims(maps: &[Dim], boxes: &[Dim]) -> Result<[Dim; 3]> {
    let is_square = maps.len() == 4 && maps[2].may_equal(maps[3]) && maps[2].known().is_none_or(|side| side >= 2);
    ensure!(
        is_square,
        "the heatmaps are {maps:?}, but [boxes, keypoints, side, side] with a side of 2 or more is wanted"
    );
    let fits = boxes.len() == 2 && boxes[0].may_equal(maps[0]) && boxes[1].known().is_none_or(|numbers| numbers >= 4);
    ensure!(fits, "the boxes are {boxes:?}, but [{}, 4] is wanted", maps[0]);
    Ok([maps[0], 4.into(), maps[1]])
}

/// The position and the height of the quadratic that fits the pixels around `best`, by one step of Newton's method.
fn peak(map: &[f32], side: usize, best: usize) -> ([f32; 2], f32) {
    let mirrored = |index: usize, step: isize| {
        index.checked_add_signed(step).filter(|&next| next < side).unwrap_or(index.wrapping_add_signed(-step))
    };
    let at = |right, down| map[mirrored(best / side, down) * side + mirrored(best % side, right)];
    let slope = [0.5 * (at(1, 0) - at(-1, 0)), 0.5 * (at(0, 1) - at(0, -1))];
    let xx = at(1, 0) - 2.0 * at(0, 0) + at(-1, 0);
    let yy = at(0, 1) - 2.0 * at(0, 0) + at(0, -1);
    let xy = 0.25 * (at(1, 1) - at(-1, 1) - at(1, -1) + at(-1, -1));
    let determinant = xx * yy - xy * xy;
    let step = if determinant.abs() < LEAST_CURVATURE {
        [0.0; 2]
    } else {
        [xy * slope[1] - yy * slope[0], xy * slope[0] - xx * slope[1]].map(|value| value / determinant)
    };
    let [x, y] = step.map(|value| value * (LONGEST_STEP / step[0].abs().max(step[1].abs())).min(1.0));
    let height = at(0, 0) + slope[0] * x + slope[1] * y + 0.5 * (xx * x * x + yy * y * y) + xy * x * y;
    ([(best % side) as f32 + 0.5 + x, (best / side) as f32 + 0.5 + y], height)
}

fn run(op: &HeatmapMaxKeypoint, call: &Call<'_>) -> Result<()> {
    let maps = call.input::<f32>(0)?;
    let boxes = call.input::<f32>(1)?;
    let results = call.output::<f32>(0, output_dims(call.dims(0)?, call.dims(1)?)?)?;
    let (keypoints, side) = (maps.shape[1], maps.shape[2]);
    for (index, map) in maps.chunks(side * side).enumerate() {
        let best = (1..map.len()).fold(0, |best, pixel| if map[pixel] > map[best] { pixel } else { best });
        let (position, height) = peak(map, side, best);
        let edges = &boxes[index / keypoints * boxes.shape[1]..];
        let [x, y] =
            [0, 1].map(|axis| edges[axis] + position[axis] * (edges[axis + 2] - edges[axis]).max(1.0) / side as f32);
        let chance = if op.should_output_softmax {
            map.iter().map(|value| (value - map[best]).exp()).sum::<f32>().recip()
        } else {
            0.0
        };
        for (row, value) in [x, y, height, chance].into_iter().enumerate() {
            results[(index / keypoints * 4 + row) * keypoints + index % keypoints] = value;
        }
    }
    Ok(())
}

pub(crate) fn register(ops: &Registry) {
    ops.declare::<HeatmapMaxKeypoint>("The x, y, score and probability of each heatmap's peak, finer than a pixel.")
        .inputs("heatmaps, boxes")
        .shape(|_, facts| facts.set(0, DType::F32, output_dims(facts.dims(0)?, facts.dims(1)?)?))
        .run(run)
        .example(|example| {
            example.floats(&[1, 2, 4, 4]).values(&[1, 4], &[3f32, 5.0, 40.0, 30.0]).with("should_output_softmax", true)
        });
}
