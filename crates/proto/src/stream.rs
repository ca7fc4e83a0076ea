//! Reading a net one operator at a time.

use crate::wire::{self, Reader, Tag};
use crate::{NetDef, OperatorDef, Result, memory};

const OPERATOR: Tag = Tag { number: 2, wire_type: wire::DELIMITED };

impl NetDef {
    /// Reads a net without its operators, and gives those one by one.
    ///
    /// An init net holds all of a model's weights. This way only one of them is ever held twice.
    pub fn decode_streaming(bytes: &[u8]) -> Result<(Self, impl ExactSizeIterator<Item = Result<OperatorDef>>)> {
        let mut net = Self::default();
        let mut reader = Reader::new(bytes);
        let bodies = split_off_operators(&mut net, &mut reader).map_err(|error| error.inside("NetDef"))?;
        let operators = bodies.into_iter().enumerate().map(move |(index, mut body)| {
            body.allowance = reader.allowance;
            let mut operator = OperatorDef::default();
            wire::merge(&mut operator, &mut body).map_err(|error| error.inside(format_args!("NetDef.op[{index}]")))?;
            reader.allowance = body.allowance;
            Ok(operator)
        });
        Ok((net, operators))
    }
}

fn split_off_operators<'a>(net: &mut NetDef, reader: &mut Reader<'a>) -> Result<Vec<Reader<'a>>> {
    let mut bodies = Vec::new();
    while !reader.is_empty() {
        let mut ahead = *reader;
        if ahead.tag()? == OPERATOR {
            ahead.allowance.spend_on::<OperatorDef>()?;
            let body = ahead.delimited().map_err(|error| error.inside(format_args!("op[{}]", bodies.len())))?;
            memory::push(&mut bodies, body)?;
            *reader = ahead;
        } else {
            wire::merge_field(net, reader)?;
        }
    }
    Ok(bodies)
}
