//! Arguments that are rare or extreme: each takes effect, or is refused.

mod common;

use common::{counting, evaluate, expect, filled, operator, tensor};
use demitasse_ops::registry;
use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::Workspace;
use demitasse_tensor::Tensor;

#[test]
fn a_quantised_slice_takes_the_bounds_of_one_axis() {
    let workspace = Workspace::new(registry());
    workspace.feed("x", counting(&[2, 4])).unwrap();
    for definition in [
        OperatorDef::new("Int8Quantize", ["x"], ["whole"]),
        OperatorDef::new("Int8Slice", ["whole"], ["part"]).with("dim", 1).with("start_idx", 1).with("end_idx", 3),
        OperatorDef::new("Int8Dequantize", ["part"], ["y"]),
    ] {
        workspace.run_operator_once(definition).unwrap();
    }
    assert_eq!(workspace.fetch("y").unwrap(), tensor(&[2, 2], &[2.0, 3.0, 6.0, 7.0]));
}

#[test]
fn a_weighted_sum_covers_several_dimensions() {
    let sum = operator("ReduceFrontWeightedSum", 2, 1).with("num_reduce_dim", 2);
    expect(sum, &[counting(&[2, 2, 2]), counting(&[2, 2])], &[&[50.0, 60.0]]);
}

#[test]
fn a_range_may_span_more_than_its_type_holds() {
    let limits = [-2_000_000_000, 2_000_000_000, 1_500_000_000].map(Tensor::scalar::<i32>);
    expect(operator("Range", 3, 1), &limits, &[&[-2e9, -5e8, 1e9]]);
}

#[test]
fn regions_run_down_and_then_across() {
    let wanted = [
        [0.0, 0.0, 0.0, 2.0, 2.0],
        [0.0, 0.0, 0.0, 1.0, 1.0],
        [0.0, 0.0, 1.0, 1.0, 2.0],
        [0.0, 1.0, 0.0, 2.0, 1.0],
        [0.0, 1.0, 1.0, 2.0, 2.0],
    ];
    expect(operator("RMACRegions", 1, 1).with("scales", 2), &[filled(&[1, 1, 3, 3], 0.0)], &[wanted.as_flattened()]);
}

#[test]
fn a_seed_fixes_which_queues_are_drawn_from() {
    const DRAWS: i64 = 64;
    let draws = || -> Vec<Tensor> {
        let workspace = Workspace::new(registry());
        let run = |definition| workspace.run_operator_once(definition).unwrap();
        for (queue, value) in [("a", 0.0), ("b", 1.0)] {
            workspace.feed("x", filled(&[], value)).unwrap();
            run(OperatorDef::new("CreateBlobsQueue", [""; 0], [queue]).with("capacity", DRAWS));
            (0..DRAWS).for_each(|_| run(OperatorDef::new("EnqueueBlobs", [queue, "x"], ["x"])));
        }
        let mut draw = OperatorDef::new("WeightedSampleDequeueBlobs", ["a", "b"], ["y", "has_ended"]);
        draw.device_option.get_or_insert_default().random_seed = Some(7);
        let net = NetDef { name: Some("draw".into()), op: vec![draw], ..NetDef::default() };
        let net = workspace.create_net(net, false).unwrap();
        (0..DRAWS).map(|_| net.run().and_then(|()| workspace.fetch("y")).unwrap()).collect()
    };
    let first = draws();
    assert_eq!(first, draws());
    assert!(first.iter().any(|value| *value != first[0]));
}

#[test]
fn an_infinite_weight_for_a_queue_is_an_error() {
    let workspace = Workspace::new(registry());
    workspace.run_operator_once(OperatorDef::new("CreateBlobsQueue", [""; 0], ["queue"])).unwrap();
    let draw = OperatorDef::new("WeightedSampleDequeueBlobs", ["queue"], ["y", "has_ended"]);
    let error = workspace.run_operator_once(draw.with("weights", vec![f32::INFINITY])).unwrap_err();
    assert!(error.to_string().contains("weights that are not finite"), "{error}");
}

#[test]
fn what_cannot_be_done_is_an_error() {
    const HUGE: i64 = 1 << 56;
    let rows = Tensor::from_slice(&[1 << 20, 1], &vec![0i64; 1 << 20]).unwrap();
    let beams = operator("CTCBeamSearchDecoder", 1, 2).with("beam_width", HUGE).with("num_candidates", HUGE);
    let cases = [
        (operator("PrependDim", 1, 1).with("dim_size", 0), vec![counting(&[2])], "must be positive"),
        (operator("UniqueUniformFill", 0, 1).with("shape", [2]).with("max", HUGE), vec![], "must fit int32"),
        (operator("Int8Slice", 1, 1).with("dim", 1), vec![counting(&[2, 2])], "start_idx"),
        (
            operator("LengthsTile", 2, 1),
            vec![filled(&[1 << 15, 4], 0.0), Tensor::vector(&[i32::MAX - 1; 1 << 15])],
            "memory",
        ),
        (operator("PadImageGradient", 1, 1).with("pad", i32::MIN), vec![filled(&[2, 2, 7, 7], 0.0)], "memory"),
        (operator("Split", 1, 2).with("split", [2, i64::MAX]), vec![filled(&[2, 0], 0.0)], "cannot be cut"),
        (beams, vec![filled(&[1, 1, 2], 0.5)], "memory"),
        (operator("onnx::GatherND", 2, 1), vec![filled(&[1, 1 << 24], 0.0), rows], "memory"),
    ];
    for (definition, inputs, wanted) in cases {
        let message = evaluate(definition, &inputs).unwrap_err().to_string();
        assert!(message.contains(wanted), "{message}");
    }
}
