//! The stack machine that follows a pickle's instructions.

use std::collections::HashMap;

use super::heap::{Constructor, Heap, Id, Object};
use super::input::Input;
use super::opcode::*;
use super::{DAMAGED, NoMemory, collect, extend};
use crate::error::Outcome;

/// Follows a pickle's instructions. Returns all objects, and the one that was pickled.
pub(super) fn run(bytes: &[u8]) -> Outcome<(Heap<'_>, Id)> {
    let mut machine = Machine {
        input: Input(bytes),
        heap: Heap::new(bytes.len()),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: HashMap::new(),
    };
    loop {
        match machine.input.number(1)? as u8 {
            STOP => return machine.top().map(|top| (machine.heap, top)),
            opcode => machine.execute(opcode)?,
        }
    }
}

struct Machine<'a> {
    input: Input<'a>,
    heap: Heap<'a>,
    stack: Vec<Id>,
    /// The stack's height at each `MARK` that is still open.
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl<'a> Machine<'a> {
    fn execute(&mut self, opcode: u8) -> Outcome<()> {
        match opcode {
            PROTO => self.input.take(1).map(drop),
            FRAME => self.input.take(8).map(drop),
            READONLY_BUFFER => Ok(()),
            MARK => extend(&mut self.marks, [self.stack.len()]),
            POP => self.pop().map(drop),
            POP_MARK => self.pop_to_mark().map(drop),
            DUP => self.push(self.top()?),
            PUT | BINPUT | LONG_BINPUT | MEMOIZE => {
                let key = self.memo_key(opcode)?;
                self.memo.try_reserve(1).or(Err(NoMemory))?;
                self.memo.insert(key, self.top()?);
                Ok(())
            }
            GET | BINGET | LONG_BINGET => {
                let key = self.memo_key(opcode)?;
                self.push(*self.memo.get(&key).ok_or(DAMAGED)?)
            }
            APPEND | SETITEM | APPENDS | SETITEMS | ADDITEMS => {
                let items = match opcode {
                    APPEND => self.pop_several(1)?,
                    SETITEM => self.pop_several(2)?,
                    _ => self.pop_to_mark()?,
                };
                self.heap.add_items(self.top()?, items)
            }
            BUILD => {
                let state = self.pop()?;
                self.heap.set_state(self.top()?, state)
            }
            _ => {
                let object = self.make_object(opcode)?;
                let id = self.heap.add(object)?;
                self.push(id)
            }
        }
    }

    fn memo_key(&mut self, opcode: u8) -> Outcome<u64> {
        match opcode {
            PUT | GET => Ok(self.input.word()?.parse()?),
            BINPUT | BINGET => self.input.number(1),
            LONG_BINPUT | LONG_BINGET => self.input.number(4),
            _ => Ok(self.memo.len() as u64),
        }
    }

    fn make_object(&mut self, opcode: u8) -> Outcome<Object<'a>> {
        let input = &mut self.input;
        Ok(match opcode {
            NONE => Object::Ignored,
            FLOAT => input.line().map(|_| Object::Ignored)?,
            BINFLOAT => input.take(8).map(|_| Object::Ignored)?,
            NEWTRUE => Object::Integer(1),
            NEWFALSE => Object::Integer(0),
            INT | LONG => input.word()?.trim_end_matches('L').parse().map_or(Object::Ignored, Object::Integer),
            BININT1 => Object::Integer(input.number(1)? as i64),
            BININT2 => Object::Integer(input.number(2)? as i64),
            BININT => signed_integer(input.take(4)?),
            LONG1 => signed_integer(input.counted(1)?),
            LONG4 => signed_integer(input.counted(4)?),

            SHORT_BINSTRING | SHORT_BINBYTES | SHORT_BINUNICODE => Object::Bytes(input.counted(1)?.into()),
            BINSTRING | BINBYTES | BINUNICODE => Object::Bytes(input.counted(4)?.into()),
            BINBYTES8 | BINUNICODE8 | BYTEARRAY8 => Object::Bytes(input.counted(8)?.into()),
            STRING => Object::Bytes(input.quoted_bytes()?.into()),
            UNICODE => Object::Bytes(input.escaped_text()?.into()),

            EMPTY_TUPLE | EMPTY_LIST | EMPTY_SET => Object::Sequence(Vec::new()),
            TUPLE | LIST | FROZENSET => Object::Sequence(self.pop_to_mark()?),
            TUPLE1 => Object::Sequence(self.pop_several(1)?),
            TUPLE2 => Object::Sequence(self.pop_several(2)?),
            TUPLE3 => Object::Sequence(self.pop_several(3)?),
            EMPTY_DICT => Object::Dictionary(Vec::new()),
            DICT => Object::Dictionary(self.pop_to_mark()?),

            GLOBAL => {
                let module = input.word()?;
                let name = input.word()?;
                Object::Constructor(Constructor::find(module, name)?)
            }
            STACK_GLOBAL => {
                let name = self.pop()?;
                let module = self.pop()?;
                Object::Constructor(Constructor::find(&self.heap.text(module)?, &self.heap.text(name)?)?)
            }
            REDUCE => {
                let arguments = self.pop()?;
                let constructor = self.pop()?;
                self.heap.construct(constructor, arguments)?
            }
            _ => {
                let found = format!("the pickle has the instruction {opcode:#04x}");
                return Err(format!("{found}, which arrays and plain data do not need").into());
            }
        })
    }

    fn top(&self) -> Outcome<Id> {
        Ok(*self.stack.last().ok_or(DAMAGED)?)
    }

    fn push(&mut self, id: Id) -> Outcome<()> {
        extend(&mut self.stack, [id])
    }

    fn pop(&mut self) -> Outcome<Id> {
        Ok(self.stack.pop().ok_or(DAMAGED)?)
    }

    fn pop_several(&mut self, count: usize) -> Outcome<Vec<Id>> {
        let start = self.stack.len().checked_sub(count).ok_or(DAMAGED)?;
        collect(self.stack.drain(start..))
    }

    fn pop_to_mark(&mut self) -> Outcome<Vec<Id>> {
        let mark = self.marks.pop().ok_or(DAMAGED)?;
        self.pop_several(self.stack.len().checked_sub(mark).ok_or(DAMAGED)?)
    }
}

/// Reads a little-endian number in two's complement. One that is wider than 64 bits is no array's size.
fn signed_integer(bytes: &[u8]) -> Object<'static> {
    if bytes.len() > 8 {
        return Object::Ignored;
    }
    let sign = if bytes.last() >= Some(&0x80) { -1 } else { 0 };
    Object::Integer(bytes.iter().rfold(sign, |number, &byte| number << 8 | i64::from(byte)))
}
