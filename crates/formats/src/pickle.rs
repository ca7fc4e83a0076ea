//! Reads NumPy arrays out of a pickle, of any protocol, from Python 2 or 3.
//!
//! Nothing is ever called. The few names that arrays and dictionaries need are understood, and any other is an error.

use std::borrow::Cow;
use std::collections::HashMap;

use demitasse_tensor::Tensor;

use crate::npy::{Outcome, array};

const DAMAGED: &str = "the pickle is damaged or cut off";

/// It has no size, so boxing it needs no memory either.
#[derive(Debug, thiserror::Error)]
#[error("there is no memory to read it")]
struct NoMemory;

/// Adds items to a list whose length the file decides.
fn extend<T>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) -> Outcome<()> {
    items.into_iter().try_for_each(|item| Ok(list.try_reserve(1).map(|()| list.push(item)).or(Err(NoMemory))?))
}

fn collect<T>(items: impl IntoIterator<Item = T>) -> Outcome<Vec<T>> {
    let mut list = Vec::new();
    extend(&mut list, items).map(|()| list)
}

fn latin1(text: &[u8]) -> Outcome<Object<'static>> {
    Ok(Object::Bytes(collect(std::str::from_utf8(text)?.chars().map(|letter| letter as u8))?.into()))
}

/// Objects name each other by position, so a cycle or deep nesting costs nothing to hold or to drop.
type Id = usize;

enum Object<'a> {
    Integer(i64),
    /// Bytes, or text as UTF-8.
    Bytes(Cow<'a, [u8]>),
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dictionary(Vec<Id>),
    Maker(Maker),
    /// NumPy's name for a type, such as `<f4`.
    Type(String),
    Array(Tensor),
    /// Something that holds no weights.
    Other,
}

/// What calling an allowed name makes.
#[derive(Clone, Copy)]
enum Maker {
    Type,
    ArrayFromBuffer,
    Dictionary,
    /// Python 3 writes bytes for Python 2 as text to be encoded in Latin-1.
    Latin1,
    EmptyBytes,
    /// A scalar, or an array that gets its contents later.
    Other,
}

fn maker(module: &str, name: &str) -> Outcome<Maker> {
    Ok(match (format!("{module:.200}").replace("._core", ".core").as_str(), name) {
        ("numpy", "dtype") => Maker::Type,
        ("numpy", "ndarray") | ("numpy.core.multiarray", "_reconstruct" | "scalar") => Maker::Other,
        ("numpy.core.numeric", "_frombuffer") => Maker::ArrayFromBuffer,
        ("collections", "OrderedDict") => Maker::Dictionary,
        ("_codecs", "encode") => Maker::Latin1,
        ("__builtin__" | "builtins", "bytes") => Maker::EmptyBytes,
        _ => {
            return Err(format!(
                "the pickle would call {:?}, but only arrays and plain data are read",
                format!("{module:.200}.{name:.200}")
            )
            .into());
        }
    })
}

/// The arrays of a pickled dictionary, or of the one that it holds under `blobs`.
pub(crate) fn arrays(bytes: &[u8]) -> Outcome<Vec<(String, Tensor)>> {
    let mut machine = Machine { rest: bytes, budget: 3 * bytes.len(), ..Machine::default() };
    let top = machine.run()?;
    let top = machine.entries(top)?;
    let blobs = top.iter().find(|(name, _)| *name == b"blobs").map(|&(_, blobs)| blobs);
    let entries = blobs.map_or(Ok(top), |blobs| machine.entries(blobs))?;
    let tensor = |(name, id): (&[u8], Id)| {
        if let Object::Array(tensor) = &machine.objects[id] {
            Some((String::from_utf8_lossy(name).into(), tensor.clone()))
        } else {
            None
        }
    };
    collect(entries.into_iter().filter_map(tensor))
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
    /// The bytes that may still be copied. One string can be used any number of times, so a small file could fill memory.
    budget: usize,
}

impl<'a> Machine<'a> {
    fn take(&mut self, length: u64) -> Outcome<&'a [u8]> {
        Ok(self.rest.split_off(..usize::try_from(length)?).ok_or(DAMAGED)?)
    }

    fn number(&mut self, width: u64) -> Outcome<u64> {
        Ok(self.take(width)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Bytes that follow their count, which is `width` bytes long.
    fn counted(&mut self, width: u64) -> Outcome<&'a [u8]> {
        self.number(width).and_then(|length| self.take(length))
    }

    fn line(&mut self) -> Outcome<&'a [u8]> {
        let length = self.rest.iter().position(|&byte| byte == b'\n').ok_or(DAMAGED)?;
        self.take(length as u64 + 1).map(|line| line[..length].strip_suffix(b"\r").unwrap_or(&line[..length]))
    }

    fn word(&mut self) -> Outcome<&'a str> {
        Ok(std::str::from_utf8(self.line()?)?)
    }

    fn pop(&mut self, count: usize) -> Outcome<Vec<Id>> {
        collect(self.stack.drain(self.stack.len().checked_sub(count).ok_or(DAMAGED)?..))
    }

    fn pop_to_mark(&mut self) -> Outcome<Vec<Id>> {
        let mark = self.marks.pop().ok_or(DAMAGED)?;
        self.pop(self.stack.len().checked_sub(mark).ok_or(DAMAGED)?)
    }

    fn top(&self) -> Outcome<Id> {
        Ok(*self.stack.last().ok_or(DAMAGED)?)
    }

    fn bytes(&self, id: Id) -> Outcome<&[u8]> {
        if let Object::Bytes(bytes) = &self.objects[id] {
            Ok(bytes)
        } else {
            Err("the pickle has no string where one is wanted".into())
        }
    }

    /// A name, and so short.
    fn name(&self, id: Id) -> Outcome<&[u8]> {
        Ok(Some(self.bytes(id)?).filter(|bytes| bytes.len() < 4096).ok_or(DAMAGED)?)
    }

    fn text(&self, id: Id) -> Outcome<String> {
        Ok(String::from_utf8_lossy(self.name(id)?).into())
    }

    /// The arguments of a call or an array's sizes, and so few.
    fn items(&self, id: Id) -> Outcome<Vec<Id>> {
        match &self.objects[id] {
            Object::Sequence(items) if items.len() <= demitasse_tensor::MAX_RANK => collect(items.iter().copied()),
            _ => Err(DAMAGED.into()),
        }
    }

    fn entries(&self, id: Id) -> Outcome<Vec<(&[u8], Id)>> {
        let Object::Dictionary(items) = &self.objects[id] else {
            return Err("the pickle holds no dictionary of arrays".into());
        };
        collect(items.chunks_exact(2).filter_map(|pair| Some((self.name(pair[0]).ok()?, pair[1]))))
    }

    /// Follows the instructions, and returns the object that they leave.
    fn run(&mut self) -> Outcome<Id> {
        loop {
            match self.number(1)? as u8 {
                b'.' => return self.top(),
                code if self.rearrange(code)? => {}
                code => {
                    let object = self.make(code)?;
                    extend(&mut self.stack, [self.objects.len()])?;
                    extend(&mut self.objects, [object])?;
                }
            }
        }
    }

    /// Follows an instruction that makes no object, and says whether it was one.
    fn rearrange(&mut self, code: u8) -> Outcome<bool> {
        match code {
            0x80 => _ = self.take(1)?,
            0x95 => _ = self.take(8)?,
            0x98 => {}
            b'(' => extend(&mut self.marks, [self.stack.len()])?,
            b'0' => _ = self.pop(1)?,
            b'1' => _ = self.pop_to_mark()?,
            b'2' => self.top().and_then(|top| extend(&mut self.stack, [top]))?,
            b'p' | b'q' | b'r' | 0x94 | b'g' | b'h' | b'j' => {
                let key = match code {
                    b'p' | b'g' => self.word()?.parse()?,
                    b'q' | b'h' => self.number(1)?,
                    b'r' | b'j' => self.number(4)?,
                    _ => self.memo.len() as u64,
                };
                match code {
                    b'g' | b'h' | b'j' => extend(&mut self.stack, [*self.memo.get(&key).ok_or(DAMAGED)?])?,
                    _ => {
                        self.memo.try_reserve(1).or(Err(NoMemory))?;
                        self.memo.insert(key, self.top()?);
                    }
                }
            }
            b'a' | b's' | b'e' | b'u' => {
                let added = if matches!(code, b'e' | b'u') {
                    self.pop_to_mark()?
                } else {
                    self.pop(1 + usize::from(code == b's'))?
                };
                let target = self.top()?;
                let (Object::Sequence(items) | Object::Dictionary(items)) = &mut self.objects[target] else {
                    return Err(DAMAGED.into());
                };
                extend(items, added)?;
            }
            b'b' => {
                let (state, target) = (self.pop(1)?[0], self.top()?);
                self.objects[target] = match (&self.objects[target], &self.items(state)?[..]) {
                    (Object::Type(name), &[_, order, ..]) => {
                        Object::Type(self.text(order)? + name.get(1..).ok_or(DAMAGED)?)
                    }
                    (Object::Other, &[.., shape, kind, order, data]) => self.array(data, kind, shape, order)?,
                    _ => return Err(DAMAGED.into()),
                };
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn make(&mut self, code: u8) -> Outcome<Object<'a>> {
        Ok(match code {
            b'N' => Object::Other,
            b'F' => self.line().map(|_| Object::Other)?,
            b'G' => self.take(8).map(|_| Object::Other)?,
            0x88 | 0x89 => Object::Integer((code == 0x88).into()),
            b'I' | b'L' => self.word()?.trim_end_matches('L').parse().map_or(Object::Other, Object::Integer),
            b'K' => Object::Integer(self.number(1)? as i64),
            b'M' => Object::Integer(self.number(2)? as i64),
            b'J' => Object::Integer((self.number(4)? as i32).into()),
            0x8A => match self.counted(1)? {
                bytes if bytes.len() > 8 => Object::Other,
                bytes => Object::Integer(
                    bytes
                        .iter()
                        .rev()
                        .fold(-i64::from(bytes.last() >= Some(&0x80)), |number, &byte| number << 8 | i64::from(byte)),
                ),
            },
            b'U' | b'C' | 0x8C => Object::Bytes(self.counted(1)?.into()),
            b'T' | b'B' | b'X' => Object::Bytes(self.counted(4)?.into()),
            0x8D | 0x8E | 0x96 => Object::Bytes(self.counted(8)?.into()),
            b'S' => match self.line()? {
                [_, quoted @ .., _] => latin1(&unescape(quoted, true)?)?,
                _ => return Err(DAMAGED.into()),
            },
            b'V' => Object::Bytes(unescape(self.line()?, false)?.into()),
            b')' | b']' => Object::Sequence(Vec::new()),
            b't' | b'l' => Object::Sequence(self.pop_to_mark()?),
            0x85..=0x87 => Object::Sequence(self.pop(usize::from(code) - 0x84)?),
            b'}' => Object::Dictionary(Vec::new()),
            b'd' => Object::Dictionary(self.pop_to_mark()?),
            b'c' => Object::Maker(maker(self.word()?, self.word()?)?),
            0x93 => {
                self.pop(2).and_then(|names| maker(&self.text(names[0])?, &self.text(names[1])?)).map(Object::Maker)?
            }
            b'R' => self.pop(2).and_then(|pair| self.call(pair[0], &self.items(pair[1])?))?,
            _ => {
                return Err(format!(
                    "the pickle has the instruction {code:#04x}, which arrays and plain data do not need"
                )
                .into());
            }
        })
    }

    fn spend(&mut self, id: Id) -> Outcome<&[u8]> {
        self.budget =
            self.budget.checked_sub(self.bytes(id)?.len()).ok_or("the pickle would expand to many times its size")?;
        self.bytes(id)
    }

    fn call(&mut self, function: Id, arguments: &[Id]) -> Outcome<Object<'a>> {
        let Object::Maker(maker) = self.objects[function] else { return Err(DAMAGED.into()) };
        Ok(match (maker, arguments) {
            (Maker::Type, &[name, ..]) => Object::Type(format!("={}", self.text(name)?)),
            (Maker::ArrayFromBuffer, &[data, kind, shape, order]) => self.array(data, kind, shape, order)?,
            (Maker::Latin1, &[text, _]) => latin1(self.spend(text)?)?,
            (Maker::EmptyBytes, []) => Object::Bytes(Cow::default()),
            (Maker::Dictionary, []) => Object::Dictionary(Vec::new()),
            // Python 2 gives an ordered dictionary its pairs as an argument.
            (Maker::Dictionary, &[pairs]) => {
                let Object::Sequence(pairs) = std::mem::replace(&mut self.objects[pairs], Object::Other) else {
                    return Err(DAMAGED.into());
                };
                let mut items = Vec::new();
                pairs.into_iter().try_for_each(|pair| extend(&mut items, self.items(pair)?))?;
                Object::Dictionary(items)
            }
            (Maker::Other, _) => Object::Other,
            _ => return Err(DAMAGED.into()),
        })
    }

    fn array(&mut self, data: Id, kind: Id, shape: Id, order: Id) -> Outcome<Object<'a>> {
        let size = |id: Id| if let Object::Integer(size) = self.objects[id] { size.try_into().ok() } else { None };
        let (Object::Type(kind), Some(shape)) =
            (&self.objects[kind], self.items(shape)?.into_iter().map(size).collect())
        else {
            return Err(DAMAGED.into());
        };
        let (kind, is_fortran) =
            (kind.clone(), size(order) == Some(1) || self.bytes(order).is_ok_and(|order| order == b"F"));
        Ok(Object::Array(array(&kind, shape, is_fortran, self.spend(data)?)?))
    }
}

/// Turns Latin-1 with Python's escapes into UTF-8: all of them in a `quoted` string, and otherwise only `\u` and `\U`.
fn unescape(mut rest: &[u8], quoted: bool) -> Outcome<Vec<u8>> {
    let mut text = Vec::new();
    while let Some(&first) = rest.first() {
        let (letter, length) = match (rest, quoted) {
            ([b'\\', marker @ b'x', ..], true) | ([b'\\', marker @ (b'u' | b'U'), ..], false) => {
                let length = match marker {
                    b'x' => 4,
                    b'u' => 6,
                    _ => 10,
                };
                let code = u32::from_str_radix(std::str::from_utf8(rest.get(2..length).ok_or(DAMAGED)?)?, 16)?;
                (char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER), length)
            }
            ([b'\\', escaped, ..], true) => (
                match escaped {
                    b'n' => '\n',
                    b'r' => '\r',
                    b't' => '\t',
                    &other => other.into(),
                },
                2,
            ),
            _ => (first.into(), 1),
        };
        extend(&mut text, letter.encode_utf8(&mut [0; 4]).bytes())?;
        rest = &rest[length..];
    }
    Ok(text)
}
