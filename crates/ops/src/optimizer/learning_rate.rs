//! Schedules for the learning rate.

use std::f64::consts::PI;

use demitasse_runtime::{
    ArgumentInfo, Arguments, Error, FromArgument, OperatorDef, Registry, Result, ensure, fail, read_argument,
};
use demitasse_tensor::DType;

use crate::support::axes::SCALAR;

/// The factor on the base rate, by the number of the iteration.
type Schedule = Box<dyn Fn(f64) -> f64 + Send + Sync>;

#[derive(Arguments)]
struct LearningRate {
    base_lr: f32,
    #[flatten]
    policy: Policy,
}

struct Policy(Schedule);

impl Arguments for Policy {
    const NAME: &'static str = "";

    fn parse(definition: &OperatorDef) -> Result<Self> {
        Settings { definition, prefix: String::new() }.schedule().map(Self)
    }

    fn describe(list: &mut Vec<ArgumentInfo>) {
        list.push(ArgumentInfo::of::<String>("policy", None));
    }
}

/// The arguments of one policy. Those of a part of a composite policy have a prefix.
struct Settings<'a> {
    definition: &'a OperatorDef,
    prefix: String,
}

type Parser = fn(&Settings<'_>) -> Result<Schedule>;

const POLICIES: &[(&str, Parser)] = &[
    ("fixed", |_| boxed(|_| 1.0)),
    ("step", |settings| {
        let size = settings.period("stepsize", None)?;
        let gamma = settings.positive("gamma", None)?;
        boxed(move |now| gamma.powf((now / size).floor()))
    }),
    ("exp", |settings| {
        let gamma = settings.positive("gamma", None)?;
        boxed(move |now| gamma.powf(now))
    }),
    ("inv", inverse),
    ("poly", |settings| {
        let end = settings.period("max_iter", None)?;
        let power = settings.positive("power", None)?;
        boxed(move |now| (1.0 - now / end).powf(power))
    }),
    ("gate", |settings| {
        let before = settings.number("multiplier_1", 1.0)?;
        let after = settings.number("multiplier_2", 1.0)?;
        let switch = settings.count("num_iter", 0)?;
        boxed(move |now| if now < switch { before } else { after })
    }),
    ("alter", |settings| {
        let active = settings.count("active_period", -1)?;
        let inactive = settings.count("inactive_period", -1)?;
        let is_valid = active >= 0.0 && inactive >= 0.0 && active + inactive > 0.0;
        ensure!(is_valid, "active_period and inactive_period must both be given, and add up to a positive number");
        let shift = if settings.read("active_first", Some(true))? { 0.0 } else { active };
        boxed(move |now| f64::from((now + shift) % (active + inactive) < active))
    }),
    ("linearWarmup", |settings| Ok(ramp(settings.number("start_multiplier", 0.0)?, settings.count("num_iter", 0)?))),
    ("constantWarmup", |settings| {
        let factor = settings.number("multiplier", 0.5)?;
        let end = settings.count("num_iter", 0)?;
        boxed(move |now| if now < end { factor } else { 1.0 })
    }),
    ("pieceWarmup", |settings| {
        let pieces = [
            (settings.count("n1", 0)?, settings.number("m1", 0.5)?),
            (settings.count("n2", 0)?, settings.number("m2", 0.5)?),
        ];
        let last = settings.number("m3", 0.5)?;
        boxed(move |now| pieces.iter().find(|(end, _)| now < *end).map_or(last, |piece| piece.1))
    }),
    ("hill", |settings| {
        let top = settings.period("num_iter", None)?;
        let floor = settings.number("end_multiplier", 0.0)?;
        let descent = inverse(settings)?;
        let ascent = ramp(settings.number("start_multiplier", 0.0)?, top);
        Ok(followed(ascent, top, Box::new(move |now| descent(now).max(floor))))
    }),
    ("slope", |settings| {
        let start = settings.count("num_iter_1", 0)?;
        let end = settings.count("num_iter_2", 0)?;
        let first = settings.number("multiplier_1", 0.0)?;
        let last = settings.number("multiplier_2", 0.0)?;
        ensure!(start < end, "num_iter_1 is {start}, but must be less than num_iter_2, which is {end}");
        let slope = (last - first) / (end - start);
        boxed(move |now| if now < start { first } else { (first + slope * (now - start)).max(last) })
    }),
    ("cyclical", |settings| {
        cyclical(settings, settings.number("max_lr", 0.005)?, settings.period("stepsize", None)?, "decay")
    }),
    ("cosine", cosine),
    ("constantThenLinearWarmup", |settings| after_warmup(settings, Box::new(|_| 1.0))),
    ("compositeCyclical", |settings| {
        let peak = settings.number("cyclical_max_lr", 0.05)?;
        let size = settings.period("cyclical_step_size", Some(1_000_000))?;
        after_warmup(settings, cyclical(settings, peak, size, "cyclical_decay")?)
    }),
    ("compositeCosine", |settings| after_warmup(settings, cosine(&settings.under("cosine_"))?)),
    ("composite", composite),
];

impl Settings<'_> {
    fn under(&self, prefix: &str) -> Self {
        Self { definition: self.definition, prefix: format!("{}{prefix}", self.prefix) }
    }

    fn read<T: FromArgument>(&self, name: &str, default: Option<T>) -> Result<T> {
        read_argument(self.definition, &format!("{}{name}", self.prefix), default)
    }

    fn number(&self, name: &str, default: f32) -> Result<f64> {
        self.read(name, Some(default)).map(f64::from)
    }

    fn count(&self, name: &str, default: i64) -> Result<f64> {
        Ok(self.read(name, Some(default))? as f64)
    }

    fn positive(&self, name: &str, default: Option<f32>) -> Result<f64> {
        self.require_positive(name, self.read(name, default)?.into())
    }

    fn period(&self, name: &str, default: Option<i64>) -> Result<f64> {
        self.require_positive(name, self.read(name, default)? as f64)
    }

    fn require_positive(&self, name: &str, value: f64) -> Result<f64> {
        ensure!(value > 0.0, "the argument \"{}{name}\" is {value}, but must be positive", self.prefix);
        Ok(value)
    }

    fn schedule(&self) -> Result<Schedule> {
        let policy: String = self.read("policy", None)?;
        match POLICIES.iter().find(|(name, _)| *name == policy) {
            Some((_, parse)) => parse(self),
            None => Err(Error::new(format!("there is no learning rate policy {policy:?}"))
                .suggest(&policy, POLICIES.iter().map(|(name, _)| name))),
        }
    }
}

fn boxed(schedule: impl Fn(f64) -> f64 + Send + Sync + 'static) -> Result<Schedule> {
    Ok(Box::new(schedule))
}

fn ramp(start: f64, end: f64) -> Schedule {
    Box::new(move |now| if now < end { start + (1.0 - start) * now / end } else { 1.0 })
}

/// One schedule and then another. `second` counts its iterations from the switch.
fn followed(first: Schedule, switch: f64, second: Schedule) -> Schedule {
    Box::new(move |now| if now < switch { first(now) } else { second(now - switch) })
}

fn inverse(settings: &Settings<'_>) -> Result<Schedule> {
    let gamma = settings.positive("gamma", None)?;
    let power = settings.positive("power", None)?;
    boxed(move |now| (1.0 + gamma * now).powf(-power))
}

fn after_warmup(settings: &Settings<'_>, schedule: Schedule) -> Result<Schedule> {
    let start = settings.number("start_warmup_multiplier", 0.1)?;
    let flat = settings.count("constant_warmup_num_iter", 10_000_000)?;
    let rising = settings.count("linear_warmup_num_iter", 10_000_000)?;
    Ok(followed(Box::new(move |_| start), flat, followed(ramp(start, rising), rising, schedule)))
}

/// Triangles between the base rate and `peak`, which is a rate and not a factor.
fn cyclical(settings: &Settings<'_>, peak: f64, size: f64, decay: &str) -> Result<Schedule> {
    let base = f64::from(read_argument::<f32>(settings.definition, "base_lr", None)?);
    let height = (peak / base).abs() - 1.0;
    let decay = settings.number(decay, 1.0)?;
    boxed(move |now| 1.0 + height * (1.0 - (now / size % 2.0 - 1.0).abs()) * decay.powf((now / size / 2.0).floor()))
}

/// Half waves from `max_lr` down to `min_lr`, each `t_mult` times as long as the one before.
fn cosine(settings: &Settings<'_>) -> Result<Schedule> {
    let low = settings.number("min_lr", 0.1)?;
    let high = settings.number("max_lr", 0.5)?;
    let period = settings.period("period", Some(50))?;
    let growth = settings.positive("t_mult", Some(1.0))?;
    let shrink = settings.number("lr_shrink", 0.99)?;
    boxed(move |now| {
        let (wave, start) = match growth {
            1.0 => ((now / period).floor(), now - now % period),
            _ => {
                // Rounding must not put the first iteration of a wave at the end of the one before.
                let wave = ((1.0 + now / period * (growth - 1.0)).log(growth) + 1e-12).floor();
                (wave, period * (growth.powf(wave) - 1.0) / (growth - 1.0))
            }
        };
        let phase = (now - start) / (period * growth.powf(wave));
        shrink.powf(wave) * (low + (high - low) * (1.0 + (PI * phase).cos()) / 2.0)
    })
}

/// A sequence of schedules. Each lasts for its `sub_policy_num_iters`, and the last for ever. All count from iteration
/// zero.
fn composite(settings: &Settings<'_>) -> Result<Schedule> {
    ensure!(settings.prefix.is_empty(), "a part of a composite policy cannot itself be composite");
    let mut parts = Vec::new();
    let mut end = 0.0;
    for (index, length) in settings.read::<Vec<i64>>("sub_policy_num_iters", None)?.into_iter().enumerate() {
        let part = settings.under(&format!("sub_policy_{index}_"));
        end += settings.require_positive("sub_policy_num_iters", length as f64)?;
        parts.push((end, part.number("lr_scale", 1.0)?, part.schedule()?));
    }
    let Some(last) = parts.pop() else {
        fail!("sub_policy_num_iters is empty, but one length for each part is wanted")
    };
    boxed(move |now| {
        let (_, scale, schedule) = parts.iter().find(|(end, ..)| now <= *end).unwrap_or(&last);
        scale * schedule(now)
    })
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<LearningRate>(
        "`base_lr` times a factor that `policy` makes of the iteration: fixed, step, exp, inv, poly, gate, alter, \
         linearWarmup, constantWarmup, pieceWarmup, constantThenLinearWarmup, hill, slope, cyclical, cosine, \
         compositeCyclical, compositeCosine or composite.",
    )
    .inputs("iteration")
    .outputs("lr")
    .on_host(&[0], &[])
    .no_gradient()
    .shape(|_, facts| facts.set(0, DType::F32, SCALAR))
    .run(|op, call| {
        let factor = op.policy.0(super::iteration(call, 0)? as f64);
        call.output_scalar(0, (f64::from(op.base_lr) * factor) as f32)
    })
    .example(|example| example.values(&[1], &[7i64]).with("base_lr", -0.1f32).with("policy", "cosine"));
}
