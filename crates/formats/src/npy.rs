//! NumPy's `.npy` and `.npz` files.

use std::io::{Cursor, Write};
use std::path::Path;

use demitasse_tensor::{DType, Tensor, element_count};
use npyz::{NpyHeader, Order, WriteOptions, WriterBuilder};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::archive::Allowance;
use crate::error::Outcome;
use crate::{Draft, Error, Result};

const MAGIC: &[u8] = b"\x93NUMPY";
/// The longest header that is read. NumPy has the same limit.
const MAX_HEADER: usize = 10_000;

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
    let bytes = std::fs::read(path).map_err(Error::io(path))?;
    decode_npz(&bytes, false).map_err(|problem| Error::new(path, problem))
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

/// The arrays of numbers in an archive. Others, such as a list of class names, are passed over.
pub(crate) fn numbers_of_npz(bytes: &[u8]) -> Outcome<Vec<(String, Tensor)>> {
    decode_npz(bytes, true)
}

fn decode_npz(bytes: &[u8], skips_other_types: bool) -> Outcome<Vec<(String, Tensor)>> {
    let mut archive = ZipArchive::new(Cursor::new(bytes))?;
    let mut allowance = Allowance::new(bytes.len() as u64);
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        let name = entry.name().strip_suffix(".npy").unwrap_or(entry.name()).to_owned();
        let size = entry.size();
        match decode(&allowance.read(entry, size)?) {
            Ok(tensor) => arrays.push((name, tensor)),
            Err(problem) if skips_other_types && problem.is::<NotNumbers>() => {}
            Err(problem) => return Err(format!("{name:?}: {problem}").into()),
        }
    }
    Ok(arrays)
}

/// An array holds something that no tensor can.
#[derive(Debug, thiserror::Error)]
#[error("the array holds {0}, but real numbers are wanted")]
struct NotNumbers(String);

fn decode(bytes: &[u8]) -> Outcome<Tensor> {
    let (header, data) = split_header(bytes)?;
    let npyz::DType::Plain(name) = header.dtype() else { return Err(NotNumbers("records".into()).into()) };
    let dtype = ElementType::parse(&name.to_string()).ok_or_else(|| NotNumbers(format!("\"{name}\"")))?;
    let shape: Vec<_> = header.shape().iter().map(|&size| size as usize).collect();
    dtype.array(&shape, header.order(), data)
}

/// Returns the parsed header, and the bytes after it.
fn split_header(bytes: &[u8]) -> Outcome<(NpyHeader, &[u8])> {
    // npyz allocates the length that a header declares, and recurses into its brackets. So both are checked first.
    let (length, rest) = match bytes.strip_prefix(MAGIC) {
        Some([1, _, a, b, rest @ ..]) => (u32::from_le_bytes([*a, *b, 0, 0]) as usize, rest),
        Some([_, _, a, b, c, d, rest @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]) as usize, rest),
        _ => return Err("it is not a NumPy array".into()),
    };
    if length > MAX_HEADER {
        return Err(format!("the array's header has {length} bytes, but at most {MAX_HEADER} are read").into());
    }
    let (text, data) = rest.split_at_checked(length).ok_or("the array's header is cut off")?;
    if text.iter().filter(|byte| b"{([".contains(byte)).count() > 2 {
        return Err(NotNumbers("records".into()).into());
    }
    // Python 2 wrote some sizes as `3L`, which npyz does not know. No name of a type has that letter.
    let mut header = bytes[..bytes.len() - rest.len()].to_vec();
    header.extend(text.iter().map(|&byte| if byte == b'L' { b' ' } else { byte }));
    Ok((NpyHeader::from_reader(&header[..])?, data))
}

/// How NumPy stores the elements of an array of numbers.
#[derive(Clone, Copy)]
pub(crate) struct ElementType {
    dtype: DType,
    is_big_endian: bool,
}

impl ElementType {
    /// Reads a name such as `<f4`. Returns `None` for a type that no tensor has.
    pub fn parse(name: &str) -> Option<Self> {
        let bare_name = name.trim_start_matches(['<', '>', '|', '=']);
        let &(_, dtype) = TYPES.iter().find(|(known, _)| *known == bare_name)?;
        Some(Self { dtype, is_big_endian: name.starts_with('>') })
    }

    /// Copies the memory of an array into a tensor.
    pub fn array(self, shape: &[usize], order: Order, data: &[u8]) -> Outcome<Tensor> {
        let dtype = self.dtype;
        let wanted = element_count(dtype, shape)? * dtype.size();
        let Some(data) = data.get(..wanted) else {
            return Err(format!("{dtype} {shape:?} needs {wanted} bytes, but there are {}", data.len()).into());
        };
        let mut tensor = Tensor::zeros(dtype, shape)?;
        tensor.as_mut_bytes()?.copy_from_slice(data);
        if self.is_big_endian {
            tensor.as_mut_bytes()?.chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
        }
        if order == Order::C {
            return Ok(tensor);
        }
        let reversed_shape: Vec<_> = shape.iter().copied().rev().collect();
        let reversed_axes: Vec<_> = (0..shape.len()).rev().collect();
        Ok(tensor.reshaped(&reversed_shape)?.permute(&reversed_axes)?.contiguous()?)
    }
}

fn encode(tensor: &Tensor, file: &mut dyn Write) -> Outcome<()> {
    let Some((name, _)) = TYPES.iter().find(|(_, dtype)| *dtype == tensor.dtype()) else {
        return Err(format!("{} cannot be saved in NumPy's format", tensor.dtype()).into());
    };
    let dtype = npyz::DType::Plain(format!("<{name}").parse()?);
    let shape: Vec<_> = tensor.shape().iter().map(|&size| size as u64).collect();
    let file = WriteOptions::new_header_only().dtype(dtype).shape(&shape).writer(file).write_header_only()?;
    Ok(file.write_all(tensor.contiguous()?.as_bytes()?)?)
}
