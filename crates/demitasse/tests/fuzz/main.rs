//! Seeded fuzzing of every parser and every operator. Any input may be refused, but none may panic, abort or hang.
//!
//! Each target takes a fixed number of rounds, or goes on for `DEMITASSE_FUZZ_SECONDS`. `DEMITASSE_FUZZ_SEED` gives other
//! cases. The case in progress is kept in `target/tmp/fuzz`, so the one that stopped a run can be looked at.

mod bytes;
mod files;
mod nets;
mod onnx;
mod operators;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use demitasse_runtime::{Result, guarded};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus as Random;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

/// Runs `round` many times. It gets a path for its input, and may fail with any error but an internal one.
fn fuzz(target: &str, rounds: usize, mut round: impl FnMut(&mut Random, &Path) -> Result<()>) {
    limit_memory();
    let mut random = Random::seed_from_u64(setting("DEMITASSE_FUZZ_SEED").unwrap_or(0));
    let end = setting("DEMITASSE_FUZZ_SECONDS").map(|seconds| Instant::now() + Duration::from_secs(seconds));
    let (path, mut findings, mut accepted, mut refused) = (case_path(target), BTreeMap::new(), 0, 0);
    for index in (0..).take_while(|&index| end.map_or(index < rounds, |end| Instant::now() < end)) {
        match guarded(|| round(&mut random, &path)).map_err(|error| error.to_string()) {
            Ok(()) => accepted += 1,
            Err(error) if error.contains("internal error") => {
                let kept = path.with_extension(index.to_string());
                std::fs::copy(&path, &kept).unwrap();
                findings.entry(error.lines().next().unwrap().to_owned()).or_insert(kept);
            }
            Err(_) => refused += 1,
        }
    }
    println!("{target}: {accepted} cases accepted, {refused} refused");
    assert!(findings.is_empty(), "{findings:#?}");
    assert!(accepted > 0, "every case was refused, so little was tested");
}

fn case_path(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fuzz");
    std::fs::create_dir_all(&folder).unwrap();
    folder.join(name)
}

fn write_case(path: &Path, content: impl AsRef<[u8]>) {
    // Some file systems wait for the disk when a file is overwritten.
    _ = std::fs::remove_file(path);
    std::fs::write(path, content).unwrap();
}

/// Makes memory run out soon, which tests that case and spares the machine.
#[allow(unsafe_code)]
fn limit_memory() {
    let limit = libc::rlimit { rlim_cur: 1 << 30, rlim_max: 1 << 30 };
    // SAFETY: the call only reads `limit`. Where the system refuses it, the run is merely hungrier.
    unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) };
}

/// Mostly a small number, and otherwise one at the edge of a type.
fn integer(random: &mut Random) -> i64 {
    const EDGES: [i64; 7] = [i32::MAX as i64, i32::MIN as i64, 1 << 32, 1 << 40, -(1 << 40), i64::MAX, i64::MIN];
    if random.random_ratio(3, 4) { random.random_range(-3..10) } else { pick(random, &EDGES) }
}

fn float(random: &mut Random) -> f32 {
    pick(random, &[0.0, -1.0, 0.5, 3.0, 1e-30, 1e12, -1e30, f32::INFINITY, f32::NEG_INFINITY, f32::NAN])
}

fn pick<T: Clone>(random: &mut Random, choices: &[T]) -> T {
    choices.choose(random).expect("there is a choice").clone()
}

/// Changes, drops or adds one item.
fn change_list<T>(random: &mut Random, list: &mut Vec<T>, item: impl FnOnce(&mut Random) -> T) {
    match (random.random_range(0..4), random.random_range(0..=list.len())) {
        (0, at) if at < list.len() => drop(list.remove(at)),
        (1.., at) if at < list.len() => list[at] = item(random),
        _ => list.push(item(random)),
    }
}
