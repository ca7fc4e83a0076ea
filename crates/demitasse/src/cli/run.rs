//! `demitasse run`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;
use demitasse_formats::{read_labels, write_npy, write_npz};
use demitasse_runtime::{Error, Result, ensure};
use demitasse_tensor::Tensor;
use serde_json::{Value, json};

use super::Subject;
use super::report::{Report, printable, progress_bar, table};
use crate::loader::file_error;

type Labels = BTreeMap<usize, String>;

#[derive(Args)]
pub(super) struct Run {
    /// The classes' names: one on each line, or JSON
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// How many classes to show
    #[arg(long, default_value_t = 5, value_name = "COUNT")]
    top: usize,
    /// Save the outputs as .npz, or a single one as .npy
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    subject: Subject,
}

impl Run {
    pub fn execute(&self) -> Result<Report> {
        let labels = self.labels.as_deref().map(read_labels).transpose().map_err(file_error)?.unwrap_or_default();
        self.check_output_path()?;
        let (nets, files) = self.subject.find()?;
        let (model, options) = (self.subject.load(nets)?, &self.subject.inputs);
        // With one input left to fill, each file is a run of its own. With more, the files fill them together.
        let one_each = options.feeds(&model, &[])?.open(&model).len() == 1 && !files.is_empty();
        let runs: Vec<&[PathBuf]> = if one_each { files.chunks(1).collect() } else { vec![&files] };

        let (mut report, mut results, mut saved) = (String::new(), Vec::new(), Vec::new());
        for (index, files) in progress_bar("running", runs.len()).wrap_iter(runs.iter().enumerate()) {
            let feeds = options.feeds(&model, files)?;
            if let (Some(port), true) = (feeds.open(&model).first(), feeds.borrowed().is_empty()) {
                return Err(Error::new(format!("nothing is given for the input {port}"))
                    .help("add an image, a .npy or a .npz file"));
            }
            let names: Vec<_> = files.iter().map(|file| file.to_string_lossy()).collect();
            report.extend((!names.is_empty()).then(|| format!("{}\n", printable(&names.join(", ")))));
            let mut outputs = Vec::new();
            for (name, tensor) in model.run(feeds.borrowed())? {
                let Report { text, json } = self.describe(&name, &tensor, &labels)?;
                report += &text;
                outputs.push(json);
                saved.extend(
                    self.output
                        .is_some()
                        .then(|| (if runs.len() > 1 { format!("{index}_{name}") } else { name }, tensor)),
                );
            }
            results.push(json!({ "files": names, "outputs": outputs }));
        }
        if let Some(path) = &self.output {
            save(path, &saved)?;
            report += &format!("saved {}\n", path.display());
        }
        Ok(Report { text: report, json: json!({ "runs": results }) })
    }

    fn check_output_path(&self) -> Result<()> {
        let Some(output) = &self.output else { return Ok(()) };
        ensure!(
            output.extension().is_some_and(|end| end == "npy" || end == "npz"),
            "{}: the name must end in .npy or .npz",
            output.display()
        );
        let mut inputs = self.subject.paths.iter().chain(self.subject.inputs.named_files());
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
                let mismatch = !labels.is_empty() && labels.len() != classes;
                if mismatch {
                    eprintln!("warning: there are {} labels, but {name:?} has {classes} classes", labels.len());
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
        let (score, label) = (scores[class], labels.get(&class));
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
