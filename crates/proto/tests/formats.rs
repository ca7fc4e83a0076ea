use demitasse_proto::{Argument, DeviceOption, Message, NetDef, OperatorDef, TensorProto, data_type};
use demitasse_proto::{string_from_bytes, string_to_bytes};
use proptest::prelude::*;

#[test]
fn writes_the_bytes_that_the_wire_format_prescribes() {
    assert_eq!(Argument::new("a", 150).encode(), b"\x0A\x01a\x18\x96\x01");
    assert_eq!(Argument::new("a", [1.0, -2.0]).encode(), b"\x0A\x01a\x2D\0\0\x80\x3F\x2D\0\0\0\xC0");
    let tensor = TensorProto { int32_data: vec![3, -1], ..TensorProto::default() };
    assert_eq!(tensor.encode(), b"\x22\x0B\x03\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\x01");
}

#[test]
fn reads_packed_and_unpacked_values_mixed() {
    let argument =
        Argument::decode(b"\x2D\0\0\x80\x3F\x2A\x04\0\0\0\x40\x2D\0\0\x40\x40\x2D\0\0\x80\x40\x32\x02\x01\x02");
    assert_eq!(argument.map(|argument| (argument.floats, argument.ints)), Ok((vec![1.0, 2.0, 3.0, 4.0], vec![1, 2])));
}

#[test]
fn keeps_unknown_fields_and_groups() {
    let bytes = b"\x0A\x01n\xF8\x01\x07\xA3\x01\x08\x01\xA4\x01";
    assert_eq!(NetDef::decode(bytes).unwrap().encode(), bytes);
}

#[test]
fn says_where_binary_data_is_damaged() {
    let error = NetDef::decode(b"\x12\x00\x12\x04\x2A\x02\x0A\x7F").unwrap_err().to_string();
    assert!(error.starts_with("at byte 8, in NetDef.op[1].arg[0].name: a field needs 127 bytes"), "{error}");
}

#[test]
fn limits_nesting() {
    let wrap = |net, _| NetDef { arg: vec![Argument::new("net", net)], ..NetDef::default() };
    let net = (0..60).fold(NetDef::default(), wrap);
    assert!(NetDef::decode(&net.encode()).unwrap_err().to_string().contains("nested more than"));
    assert!(NetDef::from_text(&net.to_text()).unwrap_err().to_string().contains("nested more than"));
}

#[test]
fn streams_operators() {
    let operators =
        vec![OperatorDef::new("Relu", ["x"], ["y"]), OperatorDef::new("Scale", ["y"], ["y"]).with("scale", 2.0)];
    let header = NetDef { name: Some("n".into()), external_output: vec!["y".into()], ..NetDef::default() };
    let bytes = NetDef { op: operators.clone(), ..header.clone() }.encode();
    let (net, stream) = NetDef::decode_streaming(&bytes).unwrap();
    assert_eq!((net, stream.len()), (header, 2));
    assert_eq!(stream.collect::<Result<Vec<_>, _>>(), Ok(operators));
}

#[test]
fn reads_every_spelling_of_the_text_format() {
    let text = "\u{FEFF}# comment\r\nname: 'a' \"\\x41\\101\\n\\u00e9\\ud83d\\ude00\";\r\n\
                floats: [1.5f, -inf, 2e3, .5], ints: [0x10, 010, - 3] strings: []\n\
                t: < data_type: INT64 > tensors [{ data_type: 13 }, {}]";
    let argument = Argument::from_text(text).unwrap();
    assert_eq!(argument.name(), "aAA\né😀");
    assert_eq!(argument.floats, [1.5, f32::NEG_INFINITY, 2000.0, 0.5]);
    assert_eq!(argument.ints, [16, 8, -3]);
    assert_eq!(argument.t.unwrap().data_type, Some(data_type::INT64));
    assert_eq!(argument.tensors[0].data_type, Some(data_type::DOUBLE));
    assert_eq!(DeviceOption::from_text("device_id: 3").unwrap().to_text(), "cuda_gpu_id: 3\n");
}

#[test]
fn reads_the_text_of_older_editions() {
    let text =
        "storage_type: EXTERNAL external_data { source_type: SIMPLE_FILE record_id: 'w' strides: 1 record_size: 4 }";
    assert_eq!(TensorProto::from_text(text).unwrap().encode(), b"\x60\x03\x72\x09\x08\x01\x12\x01w\x20\x01\x28\x04");
    for (name, number) in [("CPU", 0), ("CUDA", 1), ("MKLDNN", 2), ("OPENGL", 3)] {
        assert_eq!(DeviceOption::from_text(&format!("device_type: {name}")).unwrap().device_type, Some(number));
    }
}

#[test]
fn says_where_text_is_wrong() {
    let cases = [
        ("op {\n  inptu: \"x\"\n}", "line 2, column 3: OperatorDef has no field \"inptu\"; did you mean \"input\"?"),
        ("op {", "line 1, column 4: this OperatorDef is never closed with '}'"),
        ("name: x", "line 1, column 7: expected a quoted string, but found \"x\""),
        ("name: \"\\q\"", "line 1, column 8: this is not a valid escape; write a backslash as \\\\"),
        ("name: '' name: ''", "line 1, column 10: \"name\" is given twice, but NetDef has only one"),
        ("arg { f: one }", "line 1, column 10: expected a number for \"f\", but found \"one\""),
    ];
    for (text, message) in cases {
        assert_eq!(NetDef::from_text(text).unwrap_err().to_string(), message);
    }
}

proptest! {
    #[test]
    fn any_bytes_survive_as_a_string(parts in prop::collection::vec(prop_oneof![
        any::<u8>().prop_map(|byte| vec![byte]),
        prop::char::range('\u{10FF00}', char::MAX).prop_map(|character| character.to_string().into_bytes()),
    ], 0..12)) {
        let bytes = parts.concat();
        prop_assert_eq!(string_to_bytes(&string_from_bytes(&bytes)).into_owned(), bytes);
    }

    #[test]
    fn arguments_survive_both_formats(name: Vec<u8>, floats: Vec<f32>, ints: Vec<i64>, strings: Vec<Vec<u8>>) {
        let argument = Argument { name: Some(string_from_bytes(&name)), floats, ints, strings, ..Argument::default() };
        prop_assert_eq!(&Argument::decode(&argument.encode())?, &argument);
        prop_assert_eq!(&Argument::from_text(&argument.to_text())?, &argument);
    }

    #[test]
    fn what_can_be_read_can_be_written_again(bytes in prop::collection::vec(0..0x40u8, 0..12), text in "[opargn{}<>:'\\\\é \\[\\]0x]*") {
        if let Ok(net) = NetDef::decode(&bytes) {
            prop_assert_eq!(NetDef::decode(&net.encode())?, net);
        }
        if let Ok(net) = NetDef::from_text(&text) {
            prop_assert_eq!(NetDef::from_text(&net.to_text())?, net);
        }
    }
}
