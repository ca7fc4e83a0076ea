//! Reading the main database of a 64-bit, little-endian LMDB file.
//!
//! The file is pages of one size. The first two describe it, and the newer of them names the root of a B+ tree. A page
//! of the tree starts with a header and the offsets of its nodes. A large value lies in pages of its own.

use super::Entry;
use super::files::Source;
use crate::Result;

pub(super) const MAGIC: u32 = 0xBEEF_C0DE;
pub(super) const VERSION: u32 = 1;
pub(super) const PAGE_HEADER: usize = 16;
pub(super) const NODE_HEADER: usize = 8;
pub(super) const NO_PAGE: u64 = u64::MAX;

/// The flags of a page.
pub(super) const BRANCH: u16 = 1;
pub(super) const LEAF: u16 = 2;
pub(super) const OVERFLOW: u16 = 4;
pub(super) const META: u16 = 8;

/// The flag of a node whose value lies in overflow pages.
pub(super) const LARGE_VALUE: u16 = 1;

const META_SIZE: u64 = 152;
const MOST_LEVELS: usize = 64;

pub(super) fn is_lmdb(head: &[u8]) -> bool {
    number(head, PAGE_HEADER, 4) == Some(MAGIC.into())
}

/// The little-endian number of `size` bytes at an offset.
fn number(bytes: &[u8], offset: usize, size: usize) -> Option<u64> {
    Some(bytes.get(offset..offset + size)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
}

struct Meta {
    page_size: u64,
    root: u64,
    transaction: u64,
}

impl Meta {
    fn read(source: &Source, start: u64) -> Result<Self> {
        let bytes = source.read(source.span(start, META_SIZE)?)?;
        let field = |offset, size| number(&bytes, offset, size).unwrap_or_default();
        let meta = Self { page_size: field(40, 4), root: field(128, 8), transaction: field(144, 8) };
        if !is_lmdb(&bytes) || field(20, 4) != u64::from(VERSION) || !(512..=1 << 16).contains(&meta.page_size) {
            return Err(source.damaged("it lacks the header of a 64-bit LMDB"));
        }
        Ok(meta)
    }
}

/// A page on the way from the root to the current record.
struct Level {
    start: u64,
    bytes: Vec<u8>,
    next_node: usize,
}

enum Node {
    Child(u64),
    Record { key: Vec<u8>, start: u64, size: u64 },
    End,
}

impl Level {
    /// `None` if the page makes no sense.
    fn advance(&mut self, page_size: u64) -> Option<Node> {
        let field = |offset, size| number(&self.bytes, offset, size);
        let slot = PAGE_HEADER + 2 * self.next_node;
        if slot as u64 >= field(12, 2)? {
            return Some(Node::End);
        }
        self.next_node += 1;
        let node = field(slot, 2)? as usize;
        let key = node + NODE_HEADER..node + NODE_HEADER + field(node + 6, 2)? as usize;
        let (start, size) = match (field(10, 2)? as u16 & (BRANCH | LEAF | OVERFLOW | META), field(node + 4, 2)? as u16)
        {
            (BRANCH, _) => return Some(Node::Child(field(node, 6)?)),
            (LEAF, LARGE_VALUE) => {
                (field(key.end, 8)?.checked_mul(page_size)?.checked_add(PAGE_HEADER as u64)?, field(node, 4)?)
            }
            (LEAF, 0) => {
                (self.start + key.end as u64, field(node, 4).filter(|size| key.end as u64 + size <= page_size)?)
            }
            _ => return None,
        };
        Some(Node::Record { key: self.bytes.get(key)?.into(), start, size })
    }
}

/// A walk through the records.
pub(super) struct Tree {
    meta: Meta,
    path: Vec<Level>,
    /// A tree visits no page twice, so more visits than pages mean a cycle.
    pages_visited: u64,
}

impl Tree {
    pub fn open(source: &Source) -> Result<Self> {
        let first = Meta::read(source, 0)?;
        let second = Meta::read(source, first.page_size)?;
        let meta = if second.transaction > first.transaction { second } else { first };
        Ok(Self { meta, path: Vec::new(), pages_visited: 0 })
    }

    pub fn rewind(&mut self) {
        self.path.clear();
        self.pages_visited = 0;
    }

    pub fn advance(&mut self, source: &Source) -> Result<Option<Entry>> {
        if self.pages_visited == 0 && self.meta.root != NO_PAGE {
            self.descend(source, self.meta.root)?;
        }
        while let Some(level) = self.path.last_mut() {
            match level.advance(self.meta.page_size) {
                Some(Node::End) => drop(self.path.pop()),
                Some(Node::Child(page)) => self.descend(source, page)?,
                Some(Node::Record { key, start, size }) => {
                    return Ok(Some(Entry { key, value: source.span(start, size)? }));
                }
                None => {
                    let problem = "is damaged, or holds named databases or repeated keys";
                    return Err(source.damaged(format!("the page at {} {problem}", level.start)));
                }
            }
        }
        Ok(None)
    }

    fn descend(&mut self, source: &Source, page: u64) -> Result<()> {
        self.pages_visited += 1;
        if self.path.len() == MOST_LEVELS || self.pages_visited > source.length / self.meta.page_size {
            return Err(source.damaged("its pages do not form a tree"));
        }
        let span = source.span(page.saturating_mul(self.meta.page_size), self.meta.page_size)?;
        self.path.push(Level { start: span.start, bytes: source.read(span)?, next_node: 0 });
        Ok(())
    }
}
