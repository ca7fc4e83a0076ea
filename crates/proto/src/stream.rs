//! Reading a net one operator at a time.

use crate::wire::{self, Reader, Tag};
use crate::{NetDef, OperatorDef, Result};

const OPERATOR: Tag = Tag { number: 2, wire_type: wire::DELIMITED };

impl NetDef {
    /// Reads a net without its operators, and gives those one by one.
    ///
    /// An init net holds all of a model's weights. This way only one of them is ever held twice.
    pub fn decode_streaming(bytes: &[u8]) -> Result<(Self, impl ExactSizeIterator<Item = Result<OperatorDef>>)> {
        let mut net = Self::default();
        let bodies = split_off_operators(&mut net, Reader::new(bytes)).map_err(|error| error.inside("NetDef"))?;
        let operators = bodies.into_iter().enumerate().map(|(index, body)| {
            let mut operator = OperatorDef::default();
            wire::merge(&mut operator, body).map_err(|error| error.inside(&format!("NetDef.op[{index}]")))?;
            Ok(operator)
        });
        Ok((net, operators))
    }
}

fn split_off_operators<'a>(net: &mut NetDef, mut reader: Reader<'a>) -> Result<Vec<Reader<'a>>> {
    let mut bodies = Vec::new();
    while !reader.is_empty() {
        let mut ahead = reader;
        if ahead.tag()? == OPERATOR {
            bodies.push(ahead.delimited().map_err(|error| error.inside(&format!("op[{}]", bodies.len())))?);
            reader = ahead;
        } else {
            wire::merge_field(net, &mut reader)?;
        }
    }
    Ok(bodies)
}
