//! Reading columns from a text file, with a line for each row and tabs between the fields.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};

use demitasse_runtime::{Arguments, Call, Error, Object, Registry, Result, data_type, ensure, fail};
use demitasse_tensor::{ByteString, DType};
use parking_lot::Mutex;

#[derive(Arguments, Clone)]
struct CreateTextFileReader {
    filename: String,
    #[default(1)]
    num_passes: usize,
    field_types: Vec<i64>,
}

struct Lines {
    source: CreateTextFileReader,
    file: BufReader<File>,
    passes: usize,
    line: usize,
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

    fn next_row(&mut self) -> Result<Option<Vec<ByteString>>> {
        let mut line = Vec::new();
        while self.passes < self.source.num_passes {
            if self.file.read_until(b'\n', &mut line).map_err(|problem| self.error(problem))? > 0 {
                self.line += 1;
                line.pop_if(|last| *last == b'\n');
                return Ok(Some(line.split(|&byte| byte == b'\t').map(Vec::from).collect()));
            }
            self.passes = if self.line == 0 { usize::MAX } else { self.passes + 1 };
            self.line = 0;
            self.file.rewind().map_err(|problem| self.error(problem))?;
        }
        Ok(None)
    }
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
            let Some(row) = lines.next_row()? else { break };
            if row.len() != count {
                return Err(lines.error(format_args!("there are {} fields, but {count} are wanted", row.len())));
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
        let file = File::open(&op.filename).map_err(|problem| Error::new(format!("{}: {problem}", op.filename)))?;
        let lines = Lines { source: op.clone(), file: BufReader::new(file), passes: 0, line: 0 };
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
