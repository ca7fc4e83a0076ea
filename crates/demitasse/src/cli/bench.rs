//! `demitasse bench`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::Args;
use demitasse_compiler::Timing;
use demitasse_kernels::{InstructionSet, peak_flops, with_threads};
use demitasse_runtime::{Result, ensure};
use serde_json::{Value, json};

use super::report::{Report, folded, progress_bar, spinner, table};
use super::{Placement, Subject};
use crate::loader::file_error;
use demitasse_tensor::Device;

const FEWEST_RUNS: usize = 5;
/// Steps are timed in runs of their own, so that reading the clock does not count toward the latency.
const MAX_PROFILED_RUNS: usize = 25;

#[derive(Args)]
pub(super) struct Bench {
    /// How long to keep running
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// List every step, not the totals of each kind
    #[arg(long)]
    steps: bool,
    /// Write one run as a trace for chrome://tracing or Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    placement: Placement,
    #[command(flatten)]
    subject: Subject,
}

/// One line of the table.
#[derive(Default)]
struct Row {
    kind: String,
    /// A step's output, or the number of steps of this kind.
    detail: String,
    milliseconds: f64,
    flops: usize,
}

fn milliseconds<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64() * 1e3))
}

/// The value at this fraction of the way from the least to the greatest.
fn quantile(values: &mut [f64], fraction: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * fraction).round() as usize]
}

impl Bench {
    pub fn execute(&self) -> Result<Report> {
        ensure!(
            self.seconds.is_finite() && self.seconds >= 0.0,
            "--seconds is {}, but must be zero or more",
            self.seconds
        );
        let ((model, files), load) = milliseconds(|| {
            let (nets, files) = self.subject.find()?;
            Ok((self.subject.load_on(nets, &self.placement)?, files))
        })?;
        let mut feeds = self.subject.inputs.feeds(&model, &files)?;
        feeds.invent_the_rest(&model)?;
        let feeds = feeds.borrowed();
        let device = self.placement.device;
        ensure!(
            device.is_cpu() || !(self.steps || self.trace.is_some()),
            "the steps on a GPU cannot be timed, since they only queue work"
        );
        // Downloading the results is what waits for a GPU.
        let run = || model.0.run(&feeds, None)?.iter().try_for_each(|output| Ok(output.to(Device::Cpu).map(drop)?));
        let compiling = spinner("compiling");
        let (_, first) = milliseconds(run)?;
        drop(compiling);

        let bar = progress_bar("timing", 100);
        let start = Instant::now();
        let mut times = Vec::new();
        while times.len() < FEWEST_RUNS || start.elapsed().as_secs_f64() < self.seconds {
            times.push(milliseconds(run)?.1);
            bar.set_position((100.0 * start.elapsed().as_secs_f64() / self.seconds).min(100.0) as u64);
        }
        let profile_count = if device.is_cpu() { (times.len() / 2).min(MAX_PROFILED_RUNS) } else { 0 };
        let mut profiles = vec![Vec::new(); profile_count];
        profiles.iter_mut().try_for_each(|timings| model.0.run(&feeds, Some(timings)).map(drop))?;
        drop(bar);
        if let Some(path) = &self.trace {
            write_trace(path, &profiles[profiles.len() - 1])?;
        }

        let [least, median, slow] = [0.0, 0.5, 0.9].map(|fraction| quantile(&mut times, fraction));
        let inputs: Vec<_> = feeds.iter().map(|(name, tensor)| (*name, tensor.to_string())).collect();
        let inputs = folded(&inputs).join(", ");
        let runs = times.len();
        let latency = format!("median {median:.3} ms over {runs} runs (fastest {least:.3}, 90% within {slow:.3})");
        let start_up = format!("loading took {load:.0} ms, and the first run {first:.0} ms");
        let mut json = json!({
            "inputs": feeds.iter().map(|(name, tensor)| json!({ "name": name, "shape": tensor.shape() })).collect::<Vec<_>>(),
            "device": device.to_string(),
            "runs": runs,
            "milliseconds": { "median": median, "min": least, "p90": slow, "load": load, "first_run": first },
        });
        if device.is_gpu() {
            let text = format!("{inputs}, on {device}, with the copies to and from it\n{latency}\n{start_up}\n");
            return Ok(Report { text, json });
        }

        let threads = self.subject.threads.map_or_else(demitasse_kernels::threads, usize::from);
        let set = InstructionSet::current().name();
        let steps = step_rows(&profiles);
        let peak = with_threads(threads, peak_flops) / 1e9;
        let rate = steps.iter().map(|step| step.flops).sum::<usize>() as f64 / median / 1e6;
        let text = format!(
            "{inputs}, on {threads} thread{} with {set}\n{latency}\n\
             {rate:.0} GFLOP/s, which is {:.0}% of this machine's peak{}\n{start_up}\n\n{}",
            if threads == 1 { "" } else { "s" },
            100.0 * rate / peak,
            if rate > peak { ", counting the work that Winograd's method saves" } else { "" },
            if self.steps { rows_text(&steps, "writes") } else { rows_text(&totals(&steps), "steps") },
        );
        let step = |row: &Row| json!({ "operators": row.kind, "output": row.detail, "milliseconds": row.milliseconds, "flops": row.flops });
        json["threads"] = threads.into();
        json["instruction_set"] = set.into();
        json["gflops"] = json!({ "median": rate, "peak": peak });
        json["steps"] = steps.iter().map(step).collect();
        Ok(Report { text, json })
    }
}

/// Each step with its median time.
fn step_rows(profiles: &[Vec<Timing>]) -> Vec<Row> {
    let row = |(position, step): (usize, &Timing)| {
        let mut times: Vec<_> =
            profiles.iter().filter_map(|run| Some(run.get(position)?.duration.as_secs_f64() * 1e3)).collect();
        Row {
            kind: step.kind.clone(),
            detail: step.output.clone(),
            milliseconds: quantile(&mut times, 0.5),
            flops: step.flops,
        }
    };
    profiles[0].iter().enumerate().map(row).collect()
}

/// The sum for each kind of step, the slowest first.
fn totals(steps: &[Row]) -> Vec<Row> {
    let mut kinds = BTreeMap::<_, Vec<&Row>>::new();
    steps.iter().for_each(|step| kinds.entry(&step.kind).or_default().push(step));
    let total = |(kind, steps): (&String, Vec<&Row>)| Row {
        kind: kind.clone(),
        detail: steps.len().to_string(),
        milliseconds: steps.iter().map(|step| step.milliseconds).sum(),
        flops: steps.iter().map(|step| step.flops).sum(),
    };
    let mut rows: Vec<_> = kinds.into_iter().map(total).collect();
    rows.sort_by(|a, b| b.milliseconds.total_cmp(&a.milliseconds));
    rows
}

fn rows_text(rows: &[Row], detail: &str) -> String {
    let total: f64 = rows.iter().map(|row| row.milliseconds).sum();
    let cells = |row: &Row| {
        let rate = (row.flops > 0).then(|| format!("{:.1}", row.flops as f64 / row.milliseconds / 1e6));
        let share = format!("{:.1}%", 100.0 * row.milliseconds / total);
        vec![format!("{:.3}", row.milliseconds), share, rate.unwrap_or_default(), row.kind.clone(), row.detail.clone()]
    };
    let heading = ["ms", "share", "GFLOP/s", "operators", detail].map(String::from).to_vec();
    table(">>><<", &[heading].into_iter().chain(rows.iter().map(cells)).collect::<Vec<_>>())
}

fn write_trace(path: &Path, timings: &[Timing]) -> Result<()> {
    let event = |step: &Timing| {
        let [start, duration] = [step.start - timings[0].start, step.duration].map(|time| time.as_secs_f64() * 1e6);
        let details = json!({ "output": step.output, "flops": step.flops });
        json!({ "name": step.kind, "ph": "X", "ts": start, "dur": duration, "pid": 0, "tid": 0, "args": details })
    };
    let trace = json!({ "traceEvents": timings.iter().map(event).collect::<Vec<Value>>() });
    std::fs::write(path, trace.to_string()).map_err(demitasse_formats::Error::io(path)).map_err(file_error)
}
