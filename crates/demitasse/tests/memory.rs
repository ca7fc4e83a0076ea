//! Files that need more memory than the command may have. Each must give an error, and not abort the process.
#![cfg(all(feature = "cli", target_os = "linux"))]

use std::path::Path;
use std::process::Command;

const MEGABYTE: usize = 1 << 20;

/// What the command says of a file when it may have this many megabytes.
fn refusal(name: &str, content: &[u8], megabytes: usize) -> String {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, content).unwrap();
    let net = path.with_extension("pbtxt");
    std::fs::write(&net, "op { type: 'MaxPool' input: 'x' output: 'y' arg { name: 'kernel' i: 1 } }").unwrap();
    let output = Command::new("sh")
        .args(["-c", &format!("ulimit -d {} && exec \"$@\"", megabytes << 10), "sh", env!("CARGO_BIN_EXE_demitasse")])
        .arg(if name.ends_with(".bmp") { "run" } else { "inspect" })
        .args((name.ends_with(".pkl") || name.ends_with(".bmp")).then_some(net))
        .arg(&path)
        .output()
        .unwrap();
    std::fs::remove_file(path).unwrap();
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(1), "{name}: {message}");
    message
}

/// A field of the binary format that starts with its length.
fn field(number: u8, body: &[u8]) -> Vec<u8> {
    let length = [0, 7, 14, 21].map(|shift| (body.len() >> shift & 0x7F) as u8 | if shift < 21 { 0x80 } else { 0 });
    [&[number << 3 | 2], &length[..], body].concat()
}

#[test]
fn running_out_of_memory_while_reading_is_an_error() {
    let relu = [field(1, b"x"), field(2, b"y"), field(4, b"Relu")].concat();
    let cases = [
        ("arguments.pb", field(6, &[]).repeat(MEGABYTE)),
        ("operators.pb", field(2, &[relu, field(5, &field(8, &[]))].concat()).repeat(50_000)),
        ("names.pb", field(7, b"x").repeat(MEGABYTE)),
        ("integers.pb", field(6, &field(6, &vec![1; 8 * MEGABYTE]))),
        ("bytes.pb", field(6, &field(4, &vec![1; 24 * MEGABYTE]))),
        ("unknown.pb", field(15, &vec![1; 24 * MEGABYTE])),
        ("arguments.txt", b"arg { n {} } ".repeat(100_000)),
        ("nodes.onnx", [&[8, 7], &field(7, &field(1, &[]).repeat(MEGABYTE))[..]].concat()),
        ("objects.pkl", [&b"\x80\x02"[..], &vec![b'N'; MEGABYTE]].concat()),
        ("tuples.pkl", [&b"\x80\x02N"[..], &vec![0x85; MEGABYTE]].concat()),
    ];
    for (name, content) in cases {
        let message = refusal(name, &content, 40);
        assert!(message.contains("there is no memory to read it"), "{name}: {message}");
    }
}

#[test]
fn an_image_past_the_limit_is_refused_before_it_is_decoded() {
    let size = [0, 0, 54, 40, 20_000, 20_000, 1 | 24 << 16, 0, 0, 0, 0, 0, 0].map(u32::to_le_bytes);
    let message = refusal("wide.bmp", &[b"BM", size.as_flattened()].concat(), 40);
    assert!(message.contains("more than the limit of 512 MB"), "{message}");
}

#[test]
fn empty_messages_cannot_fill_memory() {
    let message = refusal("empty.pb", &[field(1, b"net"), b"\x32\x00".repeat(2 * MEGABYTE)].concat(), 2000);
    assert!(message.contains("over 64 times its size"), "{message}");
}
