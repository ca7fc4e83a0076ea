//! Recognises a detector's outputs, lists them, and draws them.

use demitasse_formats::Picture;
use demitasse_tensor::Tensor;
use serde_json::{Value, json};

use super::report::{Report, table};
use super::run::Labels;

/// Told apart with most kinds of colour blindness, and dark enough for white text.
const COLOURS: [[u8; 3]; 5] = [[0, 114, 178], [213, 94, 0], [0, 158, 115], [170, 68, 153], [153, 120, 0]];
const MASK_OPACITY: f32 = 0.45;

struct Detection {
    score: f64,
    class: usize,
    edges: [f64; 4],
    /// The chance that each cell of the box belongs to the object.
    mask: Option<Tensor>,
}

/// The best first.
pub(super) struct Detections(Vec<Detection>);

impl Detections {
    /// Looks for what `BoxWithNMSLimit` gives: a matrix of boxes, and vectors of scores and then of classes.
    pub fn find(outputs: &[(String, Tensor)], threshold: f64) -> Option<Self> {
        let tensors = || outputs.iter().map(|(_, tensor)| tensor);
        let boxes = tensors().find(|tensor| matches!(tensor.shape(), [_, 4]))?;
        let count = boxes.shape()[0];
        let boxes = boxes.to_f64s().ok()?;
        let mut vectors =
            tensors().filter(|tensor| tensor.shape() == [count]).filter_map(|tensor| tensor.to_f64s().ok());
        let mut scores = vectors.next()?;
        let mut classes = vectors.next()?;
        let is_whole = |values: &[f64]| values.iter().all(|value| value.fract() == 0.0 && *value >= 0.0);
        if !is_whole(&classes) {
            (scores, classes) = is_whole(&scores).then_some((classes, scores))?;
        }
        let masks = tensors().find(|tensor| tensor.rank() == 4 && tensor.shape()[0] == count && !tensor.is_empty());
        let detection = |row: usize| {
            let class = classes[row] as usize;
            let mask = masks.and_then(|masks| {
                masks.narrow(0, row, 1).ok()?.narrow(1, if masks.shape()[1] == 1 { 0 } else { class }, 1).ok()
            });
            Detection { score: scores[row], class, edges: std::array::from_fn(|edge| boxes[4 * row + edge]), mask }
        };
        let mut found: Vec<_> = (0..count).filter(|&row| scores[row] >= threshold).map(detection).collect();
        found.sort_by(|a, b| b.score.total_cmp(&a.score));
        Some(Self(found))
    }

    pub fn report(&self, labels: &Labels) -> Report {
        let heading = ["score", "left", "top", "right", "bottom", "class", ""].map(String::from).to_vec();
        let cells = |each: &Detection| {
            let class = [each.class.to_string(), labels.get(&each.class).cloned().unwrap_or_default()];
            [format!("{:.3}", each.score)]
                .into_iter()
                .chain(each.edges.map(|edge| format!("{edge:.1}")))
                .chain(class)
                .collect()
        };
        let rows: Vec<_> = [heading].into_iter().chain(self.0.iter().map(cells)).collect();
        let entry = |each: &Detection| json!({ "score": each.score, "class": each.class, "label": labels.get(&each.class), "box": each.edges });
        let text = if self.0.is_empty() { "  nothing was detected\n".into() } else { table(">>>>>><", &rows) };
        Report { text, json: self.0.iter().map(entry).collect::<Value>() }
    }

    pub fn draw(&self, mut photo: Picture, labels: &Labels) -> Picture {
        let size = photo.size();
        let zoom = (size[0].max(size[1]) / 500).max(1);
        for (index, each) in self.0.iter().enumerate().rev() {
            let colour = COLOURS[index % COLOURS.len()];
            let area @ [left, top, right, bottom] =
                [0, 1, 2, 3].map(|edge| (each.edges[edge].round() as u32).min(size[edge % 2] - 1) + edge as u32 / 2);
            if let Some((shape, chances)) =
                each.mask.as_ref().and_then(|mask| Some((mask.shape(), mask.to_f64s().ok()?)))
            {
                photo.paint(area, colour, |x, y| {
                    let at = [(y - top, bottom - top), (x - left, right - left)]
                        .map(|(offset, span)| (f64::from(offset) + 0.5) / f64::from(span));
                    if sample(&chances, [shape[2], shape[3]], at) > 0.5 { MASK_OPACITY } else { 0.0 }
                });
            }
            photo.paint(area, colour, |x, y| {
                f32::from((x - left).min(right - 1 - x).min(y - top).min(bottom - 1 - y) < 2 * zoom)
            });
            let name = labels.get(&each.class).cloned().unwrap_or_else(|| format!("class {}", each.class));
            photo.label([left, top], &format!("{name} {:.2}", each.score), colour, zoom);
        }
        photo
    }
}

/// A grid's bilinear value at a fraction of its height and of its width.
fn sample(grid: &[f64], size: [usize; 2], at: [f64; 2]) -> f64 {
    let [rows, columns] = [0, 1].map(|axis| {
        let position = (at[axis] * size[axis] as f64 - 0.5).clamp(0.0, size[axis] as f64 - 1.0);
        [(position.floor() as usize, 1.0 - position.fract()), (position.ceil() as usize, position.fract())]
    });
    rows.iter()
        .flat_map(|(row, vertical)| {
            columns.map(|(column, horizontal)| vertical * horizontal * grid[row * size[1] + column])
        })
        .sum()
}
