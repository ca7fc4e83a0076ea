//! NumPy's `.npy` and `.npz` files.

use std::io::{Cursor, Write};
use std::path::Path;

use demitasse_tensor::{DType, Tensor, element_count};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::archive::Allowance;
use crate::draft::Draft;
use crate::{Error, Result};

pub(crate) type Outcome<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const MAGIC: &[u8] = b"\x93NUMPY";
/// What the first version of the format allows. Only arrays of records need more.
const LONGEST_HEADER: u32 = u16::MAX as u32;
/// NumPy's name for a type, without the byte order.
const TYPES: [(&str, DType); 12] = {
    use DType::*;
    [
        ("f2", F16),
        ("f4", F32),
        ("f8", F64),
        ("i1", I8),
        ("i2", I16),
        ("i4", I32),
        ("i8", I64),
        ("u1", U8),
        ("u2", U16),
        ("u4", U32),
        ("u8", U64),
        ("b1", Bool),
    ]
};

/// Reads an array in either byte order and either memory order.
pub fn read_npy(path: &Path) -> Result<Tensor> {
    decode(&std::fs::read(path).map_err(Error::io(path))?).map_err(|problem| Error::new(path, problem))
}

/// Reads the named arrays of an archive, in their order.
pub fn read_npz(path: &Path) -> Result<Vec<(String, Tensor)>> {
    decode_npz(&std::fs::read(path).map_err(Error::io(path))?).map_err(|problem| Error::new(path, problem))
}

/// Writes one array.
pub fn write_npy(path: &Path, tensor: &Tensor) -> Result<()> {
    Draft::write(path, |file| encode(tensor, file))
}

/// Writes named arrays.
pub fn write_npz(path: &Path, arrays: &[(String, Tensor)]) -> Result<()> {
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    Draft::write(path, |file| {
        let mut archive = ZipWriter::new(file);
        for (name, tensor) in arrays {
            archive.start_file(format!("{name}.npy"), options)?;
            encode(tensor, &mut archive).map_err(|problem| format!("{name:?}: {problem}"))?;
        }
        Ok(archive.finish().map(drop)?)
    })
}

pub(crate) fn decode_npz(bytes: &[u8]) -> Outcome<Vec<(String, Tensor)>> {
    let (mut archive, mut allowance) = (ZipArchive::new(Cursor::new(bytes))?, Allowance::new(bytes.len() as u64));
    let count = archive.len();
    let read = |index| {
        let entry = archive.by_index(index)?;
        let (name, size) = (entry.name().strip_suffix(".npy").unwrap_or(entry.name()).to_owned(), entry.size());
        let tensor = decode(&allowance.read(entry, size)?).map_err(|problem| format!("{name:?}: {problem}"))?;
        Ok((name, tensor))
    };
    (0..count).map(read).collect()
}

fn decode(bytes: &[u8]) -> Outcome<Tensor> {
    let (length, rest) = match bytes.strip_prefix(MAGIC) {
        Some([1, _, a, b, rest @ ..]) => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
        Some([2 | 3, _, a, b, c, d, rest @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        _ => return Err("it is not a NumPy array".into()),
    };
    if length > LONGEST_HEADER {
        return Err(format!("the array's header has {length} bytes, but at most {LONGEST_HEADER} are read").into());
    }
    let (header, data) = rest.split_at_checked(length as usize).ok_or("the array's header is cut off")?;
    let header = String::from_utf8_lossy(header).replace([' ', '\'', '"'], "");
    let field = |start: &str, end: &[char]| {
        header
            .split_once(start)
            .and_then(|(_, rest)| rest.split(end).next())
            .ok_or(format!("the header has no {start}"))
    };

    let sizes = field("shape:(", &[')'])?.split(',').filter(|size| !size.is_empty());
    let shape = sizes.map(|size| size.trim_end_matches('L').parse()).collect::<std::result::Result<_, _>>()?;
    array(field("descr:", &[',', '}'])?, shape, field("fortran_order:", &[',', '}'])? == "True", data)
}

/// The tensor for an array's memory. `description` is NumPy's name for its type, such as `<f4`.
pub(crate) fn array(description: &str, mut shape: Vec<usize>, is_fortran: bool, data: &[u8]) -> Outcome<Tensor> {
    let known = TYPES.iter().find(|(name, _)| *name == description.trim_start_matches(['<', '>', '|', '=']));
    let &(_, dtype) = known.ok_or(format!("the array's type is {description:?}, but numbers are wanted"))?;
    let wanted = element_count(dtype, &shape)? * dtype.size();
    let data =
        data.get(..wanted).ok_or(format!("{dtype} {shape:?} needs {wanted} bytes, but there are {}", data.len()))?;

    if is_fortran {
        shape.reverse();
    }
    let mut tensor = Tensor::zeros(dtype, &shape)?;
    tensor.as_mut_bytes()?.copy_from_slice(data);
    if description.starts_with('>') {
        tensor.as_mut_bytes()?.chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    Ok(if is_fortran { tensor.permute(&(0..shape.len()).rev().collect::<Vec<_>>())?.contiguous()? } else { tensor })
}

fn encode(tensor: &Tensor, out: &mut dyn Write) -> Outcome<()> {
    const PREFIX: usize = MAGIC.len() + 4;
    let known = TYPES.iter().find(|(_, dtype)| *dtype == tensor.dtype());
    let (name, _) = known.ok_or(format!("{} cannot be saved in NumPy's format", tensor.dtype()))?;
    let shape: String = tensor.shape().iter().map(|size| format!("{size},")).collect();
    let header = format!("{{'descr': '<{name}', 'fortran_order': False, 'shape': ({shape})}}");
    let length = (PREFIX + header.len() + 1).next_multiple_of(64) - PREFIX;
    let padded = format!("{header:width$}\n", width = length - 1);
    out.write_all(&[MAGIC, &[1, 0], &(length as u16).to_le_bytes(), padded.as_bytes()].concat())?;
    Ok(out.write_all(tensor.contiguous()?.as_bytes()?)?)
}
