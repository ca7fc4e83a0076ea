//! Reading columns from a text file, with a line for each row and tabs between the fields.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};

use demitasse_runtime::{Arguments, Call, Error, Object, Registry, Result, data_type, ensure, fail};
use demitasse_tensor::{ByteString, DType};
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use parking_lot::Mutex;

#[derive(Arguments, Clone)]
struct CreateTextFileReader {
    filename: String,
    #[default(1)]
    num_passes: usize,
    field_types: Vec<i64>,
}

type Decoded = BufReader<DecodeReaderBytes<File, Vec<u8>>>;

struct Lines {
    source: CreateTextFileReader,
    /// The file itself, from which each pass starts anew.
    file: File,
    pass: Decoded,
    passes_done: usize,
    has_rows: bool,
    /// The number of the line that was returned last.
    line: usize,
    /// Blank lines are rows only if a full one follows. These have been read, as has that line, but not yet returned.
    blank_lines_ahead: usize,
    line_ahead: Option<Vec<u8>>,
}

struct TextFileReader(Mutex<Lines>);

impl Object for TextFileReader {
    fn description(&self) -> &'static str {
        "a text file's reader"
    }
}

impl Lines {
    fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::new(format!("{}, line {}: {problem}", self.source.filename, self.line))
    }

    fn open(source: CreateTextFileReader) -> io::Result<Self> {
        let file = File::open(&source.filename)?;
        let pass = decoded(&file)?;
        Ok(Self {
            source,
            file,
            pass,
            passes_done: 0,
            has_rows: false,
            line: 0,
            blank_lines_ahead: 0,
            line_ahead: None,
        })
    }

    fn next_row(&mut self) -> io::Result<Option<Vec<ByteString>>> {
        while self.passes_done < self.source.num_passes {
            if let Some(line) = self.next_line()? {
                self.line += 1;
                // Where a row has several fields, a line without a tab or any text cannot be one.
                if self.source.field_types.len() > 1 && line.iter().all(|&byte| byte == b' ') {
                    continue;
                }
                self.has_rows = true;
                return Ok(Some(line.split(|&byte| byte == b'\t').map(Vec::from).collect()));
            }
            // If one pass finds no rows, neither will the others.
            self.passes_done = if self.has_rows { self.passes_done + 1 } else { usize::MAX };
            self.line = 0;
            self.file.rewind()?;
            self.pass = decoded(&self.file)?;
        }
        Ok(None)
    }

    /// The next line of this pass, without its LF or CRLF.
    fn next_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        while self.line_ahead.is_none() {
            let mut line = Vec::new();
            if self.pass.read_until(b'\n', &mut line)? == 0 {
                self.blank_lines_ahead = 0;
                return Ok(None);
            }
            line.pop_if(|last| *last == b'\n');
            line.pop_if(|last| *last == b'\r');
            if line.is_empty() {
                self.blank_lines_ahead += 1;
            } else {
                self.line_ahead = Some(line);
            }
        }
        if self.blank_lines_ahead > 0 {
            self.blank_lines_ahead -= 1;
            return Ok(Some(Vec::new()));
        }
        Ok(self.line_ahead.take())
    }
}

/// Honours a byte order mark. Without one the bytes pass as they are, since Caffe2's strings can hold any.
fn decoded(file: &File) -> io::Result<Decoded> {
    let decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file.try_clone()?);
    Ok(BufReader::new(decoder))
}

#[derive(Arguments)]
struct TextFileReaderRead {
    #[default(1)]
    batch_size: usize,
}

impl TextFileReaderRead {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let reader = call.object::<TextFileReader>(0)?;
        let lines = &mut *reader.0.lock();
        let types = lines.source.field_types.iter().map(|&code| match data_type::from_caffe2(code as i32) {
            Some(dtype @ (DType::F32 | DType::String)) => Ok(dtype),
            _ => fail!("field_types holds {code}, but only FLOAT and STRING can be read"),
        });
        let types = types.collect::<Result<Vec<_>>>()?;
        let count = types.len();
        ensure!(call.output_count() == count, "there are {} outputs for {count} fields", call.output_count());
        let mut columns = vec![(Vec::<f32>::new(), Vec::new()); count];
        for _ in 0..self.batch_size {
            let Some(row) = lines.next_row().map_err(|problem| lines.error(problem))? else { break };
            if row.len() != count {
                return Err(
                    lines.error(format_args!("there are {} fields between tabs, but {count} are wanted", row.len()))
                );
            }
            for ((field, (numbers, strings)), &dtype) in row.into_iter().zip(&mut columns).zip(&types) {
                if dtype == DType::String {
                    strings.push(field);
                    continue;
                }
                let text = String::from_utf8_lossy(&field);
                numbers.push(text.trim().parse().map_err(|_| lines.error(format_args!("{text:?} is not a number")))?);
            }
        }
        columns.iter().zip(types).enumerate().try_for_each(|(output, ((numbers, strings), dtype))| match dtype {
            DType::String => call.output_vector(output, strings),
            _ => call.output_vector(output, numbers),
        })
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<CreateTextFileReader>(
        "A reader that goes `num_passes` times through a file of tab-separated fields.",
    )
    .inputs("")
    .outputs("reader")
    .impure()
    .needs_trust()
    .no_gradient()
    .run(|op, call| {
        let lines = Lines::open(op.clone()).map_err(|problem| Error::new(format!("{}: {problem}", op.filename)))?;
        call.output_object(0, TextFileReader(lines.into()))
    });

    ops.declare::<TextFileReaderRead>(
        "The next rows of a text file, as a vector for each field. They are empty at the end.",
    )
    .inputs("reader")
    .outputs("columns...")
    .impure()
    .no_gradient()
    .run(TextFileReaderRead::run);
}
