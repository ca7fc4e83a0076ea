//! The parsers, on damaged copies of good files.

use std::error::Error;
use std::path::Path;

use demitasse_formats::database::{Cursor, Writer};
use demitasse_formats::{ModelFile, NetFile, read_labels, read_npy, read_weights, write_npy};
use demitasse_proto::{BlobProto, Message, NetDef, TensorProto};
use demitasse_tensor::{DType, Tensor};

use crate::bytes::mutated;
use crate::{case_path, fuzz, write_case};

type Outcome = Result<(), Box<dyn Error>>;

fn fuzz_file(target: &str, samples: &[impl AsRef<[u8]>], read: impl Fn(&Path) -> Outcome) {
    for sample in samples {
        write_case(&case_path(target), sample);
        read(&case_path(target)).unwrap();
    }
    fuzz(target, 1000, |random, path| {
        write_case(path, mutated(random, samples));
        read(path).map_err(|error| demitasse_runtime::Error::new(error.to_string()))
    });
}

const NET: &str = r#"name: "n\303\251t"  # a comment
op { input: ["x", 'w'] output: "y" type: "Conv" device_option < device_type: 1, device_id: 0x2 >
     arg { name: "pads" ints: [1, -2] floats: -1.5e3f floats: inf s: "\x41\u00e9\n" } is_gradient_op: true }
op { type: "If" arg { n { op { type: "Relu" } } t { dims: 2 data_type: INT64 int64_data: [1, 2] double_data: 1 } } }
external_input: "x";"#;

/// What can be read can be written, and read again.
fn read_net(path: &Path) -> Outcome {
    let net = NetFile { path: path.into(), bytes: std::fs::read(path)? }.decode()?;
    assert_eq!(NetDef::decode(&net.encode()).unwrap().encode(), net.encode());
    assert_eq!(NetDef::from_text(&net.to_text()).unwrap().to_text(), net.to_text());
    Ok(())
}

#[test]
fn binary_nets() {
    fuzz_file("binary_nets", &[NetDef::from_text(NET).unwrap().encode()], read_net);
}

#[test]
fn text_nets() {
    let utf16: Vec<_> = format!("\u{FEFF}{NET}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    fuzz_file("text_nets", &[NET.as_bytes(), NET.as_bytes(), &utf16], read_net);
}

#[test]
fn pickles() {
    let samples: [&[u8]; 2] = [
        b"(dp0\nS'w\\x41'\np1\ncnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR(I1\n(L2L\ntcnumpy\n\
          dtype\n(S'u1'\nI0\nI1\ntR(I3\nV\\u007c\nNtbI00\nS'\\x01\\n'\ntbsg1\nF1.5\ns.",
        b"\x80\x05ccollections\nOrderedDict\n)R\x94(\x8c\x01w\x8c\x12numpy.core.numeric\x8c\x0b_frombuffer\x93(\
          c_codecs\nencode\nX\x04\0\0\0abcd\x8c\x06latin1\x86Rcnumpy\ndtype\n\x8c\x02i2\x89\x88\x87R(K\x03\x8c\x01>Ntb\
          \x8a\x01\x02M\x01\0\x86\x8c\x01FtRq\x01\x8c\x01v]h\x01au.",
    ];
    fuzz_file("pickles", &samples, |path| Ok(read_weights(&ModelFile::on_disk(path)).map(drop)?));
}

#[test]
fn arrays() {
    let samples = [(DType::F32, &[2, 3][..]), (DType::Bool, &[]), (DType::I64, &[0, 1, 2])].map(|(dtype, shape)| {
        write_npy(&case_path("arrays"), &Tensor::zeros(dtype, shape).unwrap()).unwrap();
        std::fs::read(case_path("arrays")).unwrap()
    });
    let fortran =
        b"\x93NUMPY\x02\x00\x36\0\0\0{'descr':'>i2','fortran_order':True,'shape':(2L,1,2)}\n12345678".to_vec();
    fuzz_file("arrays", &[&samples[..], &[fortran]].concat(), |path| Ok(read_npy(path).map(drop)?));
}

#[test]
fn labels() {
    let samples = [
        "n01440764 tench, Tinca\r\nn01443537 café\r\n",
        "{0: 'tench',\n 1: \"café\"}",
        r#"{"id2label": {"1": ["n01440764", "tench"], "0": "café"}}"#,
    ];
    fuzz_file("labels", &samples, |path| Ok(read_labels(path).map(drop)?));
}

/// A checkpoint with a tensor of each of these lengths.
fn checkpoint(kind: &str, lengths: &[usize]) -> Vec<u8> {
    let path = case_path(&format!("{kind}_sample"));
    let mut writer = Writer::create(kind, &path).unwrap();
    for (index, &length) in lengths.iter().enumerate() {
        let text = format!("dims: {length} segment {{ begin: 0 end: {length} }}");
        let tensor = TensorProto { float_data: vec![0.0; length], ..TensorProto::from_text(&text).unwrap() };
        let blob = BlobProto { r#type: Some("Tensor".into()), tensor: Some(tensor), ..BlobProto::default() };
        writer.put(format!("blob{index}#%0").as_bytes(), blob.encode()).unwrap();
    }
    writer.finish().unwrap();
    std::fs::read(Cursor::open(&path).unwrap().path()).unwrap()
}

fn read_checkpoint(path: &Path) -> Outcome {
    Ok(demitasse_ops::read_saved_tensors(Cursor::untrusted(&ModelFile::on_disk(path))?).map(drop)?)
}

#[test]
fn minidb() {
    fuzz_file("minidb", &[checkpoint("minidb", &[2, 1, 5])], read_checkpoint);
}

#[test]
fn lmdb() {
    // These need a branch page and overflow pages.
    fuzz_file("lmdb", &[checkpoint("lmdb", &[400, 400, 400, 1, 1100])], read_checkpoint);
}
