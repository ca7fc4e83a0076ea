//! Runs the manual's Rust samples, and checks that the manual shows no code but this and the operators' own.

use std::path::Path;

use demitasse::training::{Net, Workspace};
use demitasse::{Result, Tensor};

#[test]
fn loading_a_model() -> Result<()> {
    std::env::set_current_dir(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut net = Net::new("given");
    net.add("Relu", &["data"], &["scores"]);
    Workspace::new().save("squeezenet", &net, &["data"], &["scores"])?;
    let batch = Tensor::vector(&[-1f32, 2.0]);

    let model = demitasse::load("squeezenet")?;
    let outputs = model.run([("data", batch)])?;
    let scores: &[f32] = outputs[0].as_slice()?;

    assert_eq!(scores, [0.0, 2.0]);
    Ok(())
}

#[test]
fn descending_a_gradient() -> Result<()> {
    use demitasse::Tensor;
    use demitasse::training::{Gradient, Net, Workspace};

    let mut net = Net::new("descend");
    net.add("Mul", &["x", "x"], &["loss"]);
    let Gradient::Dense(slope) = &net.differentiate(&["loss"])?["x"] else { unreachable!() };
    net.add("Scale", &[slope], &["step"]).with("scale", 0.1);
    net.add("Sub", &["x", "step"], &["x"]);

    let workspace = Workspace::new();
    workspace.feed("x", Tensor::vector(&[3f32]))?;
    let step = workspace.bind(&net)?;
    (0..100).try_for_each(|_| step.run())?;

    let wanted = 3.0 * 0.8f32.powi(100);
    assert!((workspace.fetch("x")?.as_slice::<f32>()?[0] / wanted - 1.0).abs() < 1e-3);
    Ok(())
}

fn lines(code: &str) -> Vec<&str> {
    code.lines().map(|line| line.trim().trim_start_matches("pub ")).filter(|line| !line.is_empty()).collect()
}

#[test]
fn every_sample_is_code_that_is_tested() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let read = |path: &Path| std::fs::read_to_string(root.join(path)).unwrap();
    let (tests, operators) = (include_str!("manual.rs"), read("crates/ops/src/elementwise/activation.rs".as_ref()));
    let pages = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut count = 0;
    for page in pages.filter(|page| page.extension().is_some_and(|end| end == "md")).chain(["README.md".into()]) {
        for rest in read(&page).split("```rust\n").skip(1) {
            let sample = lines(rest.split_once("```").unwrap().0);
            let is_run = lines(tests).windows(sample.len()).any(|window| window == sample);
            // An excerpt of a declaration may leave lines out.
            let mut declarations = lines(&operators).into_iter();
            let is_excerpt = sample.iter().all(|&line| declarations.any(|declared| declared == line));
            assert!(is_run || is_excerpt, "{}: no test runs the sample {sample:#?}", page.display());
            count += 1;
        }
    }
    assert!(count > 0, "no sample was found");
}
