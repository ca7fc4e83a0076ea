//! `demitasse run`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;
use demitasse_formats::{read_labels, write_npy, write_npz};
use demitasse_runtime::{Error, Result, ensure};
use demitasse_tensor::{Device, Tensor};
use serde_json::{Value, json};

use super::detections::Detections;
use super::report::{Report, printable, progress_bar, spinner, table};
use super::{Placement, Subject};
use crate::loader::file_error;

pub(super) type Labels = BTreeMap<usize, String>;

#[derive(Args)]
pub(super) struct Run {
    /// The classes' names: one on each line, or JSON
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// How many classes to show
    #[arg(long, default_value_t = 5, value_name = "COUNT")]
    top: usize,
    /// Save the outputs as .npz, a single one as .npy, or an image or the detections as .png or .jpg
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Show the detections that score at least this
    #[arg(long, default_value_t = 0.5, value_name = "SCORE")]
    threshold: f64,
    #[command(flatten)]
    placement: Placement,
    #[command(flatten)]
    subject: Subject,
}

impl Run {
    pub fn execute(&self) -> Result<Report> {
        let labels = self.labels.as_deref().map(read_labels).transpose().map_err(file_error)?.unwrap_or_default();
        self.output.iter().try_for_each(|path| self.check_output_path(path))?;
        let (nets, files) = self.subject.find()?;
        let model = self.subject.load_on(nets, &self.placement)?;
        let options = &self.subject.inputs;
        // With one input left to fill, each file is a run of its own. With more, the files fill them together.
        let one_each = options.feeds(&model, &[])?.open(&model).len() == 1 && !files.is_empty();
        let runs: Vec<&[PathBuf]> = if one_each { files.chunks(1).collect() } else { vec![&files] };

        let mut report = String::new();
        let mut results = Vec::new();
        let mut saved = Vec::new();
        let progress = if runs.len() > 1 { progress_bar("running", runs.len()) } else { spinner("running") };
        for (index, files) in progress.wrap_iter(runs.iter().enumerate()) {
            let feeds = options.feeds(&model, files)?;
            if let (Some(port), true) = (feeds.open(&model).first(), feeds.borrowed().is_empty()) {
                return Err(Error::new(format!("nothing is given for the input {port}"))
                    .help("add an image, a .npy or a .npz file"));
            }
            let names: Vec<_> = files.iter().map(|file| file.to_string_lossy()).collect();
            report.extend((!names.is_empty()).then(|| format!("{}\n", printable(&names.join(", ")))));
            let download = |(name, tensor): (String, Tensor)| Ok((name, tensor.to(Device::Cpu)?));
            let tensors = model.run(feeds.borrowed())?.into_iter().map(download).collect::<Result<Vec<_>>>()?;
            let detections = Detections::find(&tensors, self.threshold);
            let mut result = json!({ "files": names });
            let no_labels = Labels::new();
            let class_labels = if detections.is_some() { &no_labels } else { &labels };
            let described = tensors
                .iter()
                .map(|(name, tensor)| self.describe(name, tensor, class_labels))
                .collect::<Result<Vec<_>>>()?;
            if let Some(Report { text, json }) = detections.as_ref().map(|detections| detections.report(&labels)) {
                report += &text;
                result["detections"] = json;
            } else {
                report.extend(described.iter().map(|each| each.text.as_str()));
            }
            result["outputs"] = described.into_iter().map(|each| each.json).collect();
            results.push(result);

            let prefix = if runs.len() > 1 { format!("{index}_") } else { String::new() };
            match &self.output {
                Some(path) if is_picture(path) => {
                    let drawn =
                        detections.zip(feeds.picture).map(|(detections, photo)| detections.draw(photo, &labels));
                    let picture =
                        drawn.or_else(|| tensors.iter().find_map(|(_, tensor)| options.preprocessing.picture(tensor)));
                    let picture = picture.ok_or_else(|| {
                        Error::new("no output is an image, and none are boxes on one").help("save them as .npz")
                    })?;
                    let path =
                        path.with_file_name(format!("{prefix}{}", path.file_name().unwrap_or_default().display()));
                    self.check_output_path(&path)?;
                    picture.write(&path).map_err(file_error)?;
                    report += &format!("saved {}\n", path.display());
                }
                Some(_) => saved.extend(tensors.into_iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor))),
                None => {}
            }
        }
        if let Some(path) = self.output.as_ref().filter(|path| !is_picture(path)) {
            save(path, &saved)?;
            report += &format!("saved {}\n", path.display());
        }
        Ok(Report { text: report, json: json!({ "runs": results }) })
    }

    fn check_output_path(&self, output: &Path) -> Result<()> {
        ensure!(
            is_picture(output) || output.extension().is_some_and(|end| end == "npy" || end == "npz"),
            "{}: the name must end in .npy, .npz, .png or .jpg",
            output.display()
        );
        let mut inputs =
            self.subject.paths.iter().chain(&self.subject.weights).chain(self.subject.inputs.named_files());
        let overwrites = output
            .canonicalize()
            .is_ok_and(|output| inputs.any(|input| input.canonicalize().is_ok_and(|input| input == output)));
        ensure!(!overwrites, "{}: it is an input, so it cannot be the output too", output.display());
        Ok(())
    }

    fn describe(&self, name: &str, tensor: &Tensor, labels: &Labels) -> Result<Report> {
        let mut text = format!("{name:?} {tensor}\n");
        let mut json = json!({ "name": name, "dtype": tensor.dtype().name(), "shape": tensor.shape() });
        let values = tensor.to_f64s().unwrap_or_default();
        match *tensor.shape() {
            _ if values.is_empty() => {}
            [rows, classes, ..] if classes > 1 && tensor.dtype().is_float() && rows * classes == values.len() => {
                if let Some((last, _)) = labels.last_key_value().filter(|&(&last, _)| last != classes - 1) {
                    eprintln!("warning: the last label is that of class {last}, but {name:?} has {classes} classes");
                }
                let tops = values.chunks(classes).map(|scores| top_classes(scores, self.top, labels));
                let (texts, tops): (Vec<_>, Vec<_>) = tops.map(|top| (top.text, top.json)).unzip();
                text += &texts.join("\n");
                json["top"] = tops.into();
            }
            _ => {
                let [min, max] = [f64::min, f64::max].map(|pick| values.iter().copied().fold(values[0], pick));
                let mean = values.iter().sum::<f64>() / values.len() as f64;
                text += &format!("  from {min:.6} to {max:.6}, with the mean {mean:.6}\n");
                (json["min"], json["max"], json["mean"]) = (min.into(), max.into(), mean.into());
            }
        }
        Ok(Report { text, json })
    }
}

/// The best classes. Scores that are not a distribution already are taken for logits.
fn top_classes(scores: &[f64], count: usize, labels: &Labels) -> Report {
    let is_distribution = scores.iter().all(|&score| score >= 0.0) && (scores.iter().sum::<f64>() - 1.0).abs() < 1e-3;
    let mut classes: Vec<_> = (0..scores.len()).collect();
    classes.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let weight = |score: f64| if is_distribution { score } else { (score - scores[classes[0]]).exp() };
    let total: f64 = scores.iter().copied().map(weight).sum();
    let entries = classes.iter().take(count).map(|&class| {
        let score = scores[class];
        let label = labels.get(&class);
        let probability = weight(score) / total;
        let row = vec![
            format!("{:.2}%", 100.0 * probability),
            format!("{score:.4}"),
            class.to_string(),
            label.cloned().unwrap_or_default(),
        ];
        (row, json!({ "class": class, "label": label, "score": score, "probability": probability }))
    });
    let (rows, entries): (Vec<_>, Vec<Value>) = entries.unzip();
    let heading = ["chance", "score", "class", ""].map(String::from).to_vec();
    Report { text: table(">>><", &[vec![heading], rows].concat()), json: entries.into() }
}

fn is_picture(path: &Path) -> bool {
    path.extension().is_some_and(|end| ["png", "jpg", "jpeg"].iter().any(|known| end.eq_ignore_ascii_case(known)))
}

fn save(path: &Path, outputs: &[(String, Tensor)]) -> Result<()> {
    match outputs {
        _ if path.extension().is_some_and(|end| end == "npz") => write_npz(path, outputs).map_err(file_error),
        [(_, tensor)] => write_npy(path, tensor).map_err(file_error),
        _ => {
            Err(Error::new(format!("{}: a .npy file holds one array, but there are {}", path.display(), outputs.len()))
                .help("save them as .npz"))
        }
    }
}
