//! The network operators against values worked out by hand, where the sweep would not notice a wrong result.

mod common;

use common::{counting, evaluate, expect, filled, operator, tensor};
use demitasse_ops::registry;
use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::Workspace;
use demitasse_tensor::Tensor;

#[test]
fn each_padding_mode_places_the_windows_as_caffe2_does() {
    let pool = |mode: i64, kernel: i64, stride: i64| {
        operator("AveragePool", 1, 1).with("legacy_pad", mode).with("kernel", kernel).with("stride", stride)
    };
    let cases: [(OperatorDef, &[f32]); 8] = [
        (pool(0, 2, 2), &[1.5, 3.5, 5.5]),
        (pool(0, 3, 3).with("pads", [2, 0]), &[1.0, 3.0, 6.0]),
        (pool(1, 3, 3), &[2.0, 5.0]),
        (pool(2, 4, 2), &[2.0, 3.5, 5.5, 6.5]),
        (pool(2, 1, 4), &[2.0, 6.0]),
        (pool(3, 2, 2), &[1.5, 3.5, 5.5, 7.0]),
        (pool(3, 2, 2).with("count_include_pad", 1), &[1.5, 3.5, 5.5, 3.5]),
        (pool(3, 2, 4).with("pad", 1), &[1.0, 4.5]),
    ];
    for (definition, wanted) in cases {
        expect(definition, &[counting(&[1, 1, 7])], &[wanted]);
    }
}

#[test]
fn convolutions_read_their_weights_in_the_right_order() {
    let conv = operator("Conv", 3, 1).with("kernel_h", 1).with("kernel_w", 2);
    let inputs = |x: &[usize], weights: &[usize]| [counting(x), counting(weights), filled(&[1], 0.5)];
    expect(conv.clone(), &inputs(&[1, 2, 1, 3], &[1, 2, 1, 2]), &[&[37.5, 47.5]]);
    expect(conv.with("order", "NHWC"), &inputs(&[1, 1, 3, 2], &[1, 1, 2, 2]), &[&[30.5, 50.5]]);
    let transposed = operator("ConvTranspose", 3, 1).with("stride", 2).with("pads", [1, 0]).with("adj", 1);
    expect(transposed, &inputs(&[1, 1, 2], &[1, 1, 3]), &[&[2.5, 5.5, 4.5, 6.5, 0.5]]);
}

#[test]
fn packed_weights_follow_their_blob() {
    for kind in ["Conv", "FC"] {
        let workspace = Workspace::new(registry());
        workspace.feed("x0", filled(&[4, 16, 1, 1], 1.0)).unwrap();
        workspace.feed("x1", filled(&[8, 16, 1, 1], 1.0)).unwrap();
        workspace.feed("x2", filled(&[8], 0.0)).unwrap();
        let net = NetDef { name: Some(kind.into()), op: vec![operator(kind, 3, 1)], ..NetDef::default() };
        let net = workspace.create_net(net, false).unwrap();
        let run_and_expect = |shape: &[usize], value: f32| {
            net.run().unwrap();
            assert_eq!(workspace.fetch("y0").unwrap().reshaped(shape).unwrap(), filled(shape, value));
        };
        run_and_expect(&[4, 8], 16.0);
        workspace.run_operator_once(OperatorDef::new("Scale", ["x1"], ["x1"]).with("scale", 2.0f32)).unwrap();
        run_and_expect(&[4, 8], 32.0);
        workspace.feed("x1", filled(&[9, 16, 1, 1], 3.0)).unwrap();
        workspace.feed("x2", filled(&[9], 1.0)).unwrap();
        run_and_expect(&[4, 9], 49.0);
    }
}

#[test]
fn batch_norm_keeps_an_unbiased_running_variance() {
    let training =
        |inputs| operator("SpatialBN", inputs, 5).with("is_test", 0).with("epsilon", 0.0f32).with("momentum", 0.5f32);
    let mut inputs = vec![tensor(&[2, 1], &[1.0, 5.0])];
    inputs.extend([3.0, 1.0, 1.0, 2.0].map(|value| filled(&[1], value)));
    expect(training(5), &inputs, &[&[-2.0, 4.0], &[2.0], &[5.0], &[3.0], &[0.5]]);
    // The sums are those of 1, 5, -3 and 5, of which the last two lie in another batch.
    inputs.extend([8.0, 60.0].map(|value| filled(&[1], value)));
    let inverse = 11.0f32.sqrt().recip();
    let y = [1.0 - 3.0 * inverse, 1.0 + 9.0 * inverse];
    expect(training(7).with("num_batches", 2), &inputs, &[&y, &[1.5], &[1.0 + 22.0 / 3.0], &[2.0], &[inverse]]);
    inputs[0] = filled(&[0, 1], 0.0);
    expect(training(5), &inputs[..5], &[&[], &[1.0], &[2.0], &[0.0], &[0.0]]);
}

#[test]
fn an_even_response_window_leans_to_the_later_channels() {
    let lrn = operator("LRN", 1, 2).with("size", 2).with("alpha", 2.0f32).with("beta", 1.0f32);
    let wanted: [&[f32]; 2] = [&[1.0 / 6.0, 2.0 / 14.0, 3.0 / 10.0], &[6.0, 14.0, 10.0]];
    expect(lrn, &[counting(&[1, 3, 1, 1])], &wanted);
}

#[test]
fn the_loss_stays_exact_when_the_probability_underflows() {
    let inputs = [tensor(&[1, 2], &[0.0, 400.0]), Tensor::vector(&[0])];
    expect(operator("SoftmaxWithLoss", 2, 2), &inputs, &[&[0.0, 1.0], &[400.0]]);
}

#[test]
fn errors_say_what_was_found_and_what_was_wanted() {
    let image = filled(&[1, 5, 5, 3], 0.0);
    let weights = filled(&[4, 3, 3, 3], 0.0);
    let cases = [
        (operator("Conv", 2, 1), vec![image.clone(), weights.clone()], "the channels seem to come last"),
        (operator("Conv", 2, 1).with("kernel", 2), vec![image.clone(), weights.clone()], "the kernel is [2, 2]"),
        (operator("ConvTranspose", 2, 1).with("dilation", 2), vec![image.clone(), weights.clone()], "dilation is 2"),
        (operator("MaxPool", 1, 1).with("kernel", 4), vec![image.clone()], "spans 4 values, but the input has only 3"),
        (operator("MaxPool", 1, 1).with("kernel", 2).with("stride", 0), vec![image.clone()], "must be positive"),
        (operator("MaxPool", 1, 1).with("kernel", 1_i64 << 40), vec![image.clone()], "is the most"),
        (operator("FC", 3, 1), vec![image, weights, filled(&[4], 0.0)], "rows of 75 values"),
        (operator("SoftmaxWithLoss", 2, 2), vec![filled(&[1, 2], 0.0), Tensor::vector(&[2])], "there are 2 classes"),
    ];
    for (definition, inputs, wanted) in cases {
        let message = evaluate(definition, &inputs).unwrap_err().to_string();
        assert!(message.contains(wanted), "{message}");
    }
}
