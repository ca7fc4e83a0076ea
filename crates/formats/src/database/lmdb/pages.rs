//! Reading the main database of a 64-bit, little-endian LMDB file, with every offset checked.
//!
//! The file is pages of one size. The first two are meta pages, and the newer of them names the root of a B+ tree. A
//! page of the tree starts with a header and the offsets of its nodes. A large value lies in pages of its own.

use std::ops::Range;
use std::path::Path;

use crate::database::bounded_file::BoundedFile;
use crate::database::cursor::Reader;
use crate::{Error, ModelFile, Result};

const MAGIC: u64 = 0xBEEF_C0DE;
const VERSION: u64 = 1;
const NO_PAGE: u64 = u64::MAX;
const MAX_LEVELS: usize = 64;

const PAGE_HEADER_SIZE: usize = 16;
const NODE_HEADER_SIZE: usize = 8;
const META_SIZE: u64 = 152;

/// A little-endian number at an offset from the start of a page or a node.
#[derive(Clone, Copy)]
struct Field {
    offset: usize,
    size: usize,
}

const PAGE_FLAGS: Field = Field { offset: 10, size: 2 };
const PAGE_END_OF_OFFSETS: Field = Field { offset: 12, size: 2 };

const META_PAGE_SIZE: Field = Field { offset: 40, size: 4 };
const META_TREE_FLAGS: Field = Field { offset: 92, size: 2 };
const META_ROOT: Field = Field { offset: 128, size: 8 };
const META_LAST_PAGE: Field = Field { offset: 136, size: 8 };
const META_TRANSACTION: Field = Field { offset: 144, size: 8 };

const NODE_CHILD: Field = Field { offset: 0, size: 6 };
const NODE_VALUE_SIZE: Field = Field { offset: 0, size: 4 };
const NODE_FLAGS: Field = Field { offset: 4, size: 2 };
const NODE_KEY_SIZE: Field = Field { offset: 6, size: 2 };

/// The bits of a page's flags that tell its kind, and the two kinds that a tree is made of.
const PAGE_KIND: u64 = 0xF;
const BRANCH: u64 = 1;
const LEAF: u64 = 2;

/// The flags of a leaf's node: its value follows its key, or lies in pages of its own.
const INLINE_VALUE: u64 = 0;
const LARGE_VALUE: u64 = 1;

/// The flag of a tree in which a key can have several values.
const REPEATED_KEYS: u64 = 4;

impl Field {
    fn read(self, bytes: &[u8]) -> Option<u64> {
        let bytes = bytes.get(self.offset..self.offset + self.size)?;
        Some(bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }
}

/// Finds the magic number, and returns its offset and the format's version. The magic number follows the page header,
/// which has 12 bytes on a 32-bit machine, and 24 since LMDB 1.0.
fn find_version(head: &[u8]) -> Option<(usize, u64)> {
    let word = |offset| Field { offset, size: 4 }.read(head);
    let offset = [PAGE_HEADER_SIZE, 12, 24].into_iter().find(|&offset| word(offset) == Some(MAGIC))?;
    Some((offset, word(offset + 4)?))
}

pub(in crate::database) fn is_lmdb(head: &[u8]) -> bool {
    // The first page has the number zero. No minidb starts so, even if its first value happens to hold the magic.
    head.starts_with(&[0; 4]) && find_version(head).is_some()
}

/// Refuses a file that the LMDB library would misread, or crash on because it is cut off.
pub(super) fn check_before_mapping(path: &Path) -> Result<()> {
    let mut reader = PageReader::open(BoundedFile::open(&ModelFile::on_disk(path))?)?;
    if reader.meta.last_page < reader.file.length / reader.meta.page_size {
        return Ok(());
    }
    // A whole file can end before its last page too, if that page is free. Only a walk through the tree can tell.
    loop {
        match reader.advance() {
            Ok(Some(_)) => {}
            Ok(None) => return Ok(()),
            // A database that another process is writing has moved under the walk, and is not damaged.
            Err(_)
                if reader.check_unchanged().is_err()
                    || path.metadata().is_ok_and(|now| now.len() > reader.file.length) =>
            {
                return Ok(());
            }
            Err(error) => return Err(error),
        }
    }
}

struct Meta {
    page_size: u64,
    tree_flags: u64,
    root: u64,
    last_page: u64,
    transaction: u64,
}

impl Meta {
    fn newest(file: &BoundedFile) -> Result<Self> {
        let first = Self::read(file, 0)?;
        let second = Self::read(file, first.page_size)?;
        Ok(if second.transaction > first.transaction { second } else { first })
    }

    fn read(file: &BoundedFile, start: u64) -> Result<Self> {
        let bytes = file.read(file.span(start, META_SIZE)?)?;
        let other_format = |problem: String| {
            Error::new(&file.path, problem).help("export it with its own `mdb_dump`, and import that with `mdb_load`")
        };
        match find_version(&bytes) {
            Some((PAGE_HEADER_SIZE, VERSION)) => {}
            Some((_, VERSION)) => {
                return Err(other_format("it is a 32-bit LMDB, but only 64-bit ones are read".into()));
            }
            Some((_, version)) => {
                let found = format!("it has version {version} of LMDB's file format");
                return Err(other_format(format!("{found}, but only version {VERSION}, of LMDB 0.9, is read")));
            }
            None => return Err(file.damaged("it lacks the header of an LMDB")),
        }
        let read = |field: Field| field.read(&bytes).unwrap_or_default();
        let page_size = read(META_PAGE_SIZE);
        if !(512..=1 << 16).contains(&page_size) {
            return Err(file.damaged(format!("it declares pages of {page_size} bytes")));
        }
        Ok(Self {
            page_size,
            tree_flags: read(META_TREE_FLAGS),
            root: read(META_ROOT),
            last_page: read(META_LAST_PAGE),
            transaction: read(META_TRANSACTION),
        })
    }
}

/// A page on the way from the root to the current record.
struct Level {
    start: u64,
    page: Vec<u8>,
    next_node: usize,
}

enum Item {
    Child { page: u64 },
    Record { key: Vec<u8>, value_start: u64, value_size: u64 },
    EndOfPage,
}

impl Level {
    /// Reads the page's next node, or returns `None` if the page is damaged.
    fn advance(&mut self) -> Option<Item> {
        let node_offset = Field { offset: PAGE_HEADER_SIZE + 2 * self.next_node, size: 2 };
        if node_offset.offset as u64 >= PAGE_END_OF_OFFSETS.read(&self.page)? {
            return Some(Item::EndOfPage);
        }
        self.next_node += 1;
        let node = self.page.get(node_offset.read(&self.page)? as usize..)?;
        match PAGE_FLAGS.read(&self.page)? & PAGE_KIND {
            BRANCH => Some(Item::Child { page: NODE_CHILD.read(node)? }),
            LEAF => self.record(node),
            _ => None,
        }
    }

    /// `node` reaches to the end of the page.
    fn record(&self, node: &[u8]) -> Option<Item> {
        let page_size = self.page.len() as u64;
        let key_size = NODE_KEY_SIZE.read(node)? as usize;
        let (key, rest) = node.get(NODE_HEADER_SIZE..)?.split_at_checked(key_size)?;
        let value_size = NODE_VALUE_SIZE.read(node)?;
        let value_start = match NODE_FLAGS.read(node)? {
            INLINE_VALUE if value_size <= rest.len() as u64 => self.start + page_size - rest.len() as u64,
            LARGE_VALUE => {
                let first_page = u64::from_le_bytes(*rest.first_chunk()?);
                first_page.checked_mul(page_size)?.checked_add(PAGE_HEADER_SIZE as u64)?
            }
            _ => return None,
        };
        Some(Item::Record { key: key.into(), value_start, value_size })
    }
}

/// Walks through the tree. It takes no lock and writes nothing.
pub(in crate::database) struct PageReader {
    file: BoundedFile,
    meta: Meta,
    levels: Vec<Level>,
    /// A walk visits no page twice, so more visits than pages mean a cycle.
    pages_visited: u64,
    /// Where the current record's value lies.
    value: Range<u64>,
}

impl PageReader {
    pub fn open(file: BoundedFile) -> Result<Self> {
        let meta = Meta::newest(&file)?;
        if meta.tree_flags & REPEATED_KEYS != 0 {
            return Err(Error::new(&file.path, "it is an LMDB with repeated keys, but each key must have one value"));
        }
        Ok(Self { file, meta, levels: Vec::new(), pages_visited: 0, value: 0..0 })
    }

    fn descend(&mut self, page: u64) -> Result<()> {
        let page_size = self.meta.page_size;
        self.pages_visited += 1;
        if self.levels.len() == MAX_LEVELS || self.pages_visited > self.file.length / page_size {
            return Err(self.file.damaged("its pages do not form a tree"));
        }
        let span = self.file.span(page.saturating_mul(page_size), page_size)?;
        self.levels.push(Level { start: span.start, page: self.file.read(span)?, next_node: 0 });
        Ok(())
    }

    /// Without a lock, a writer may reuse the pages of this tree once it has committed a newer one.
    fn check_unchanged(&self) -> Result<()> {
        if Meta::newest(&self.file)?.transaction == self.meta.transaction {
            return Ok(());
        }
        Err(Error::new(&self.file.path, "it was written while it was being read").help("load it again"))
    }
}

impl Reader for PageReader {
    fn rewind(&mut self) {
        self.levels.clear();
        self.pages_visited = 0;
    }

    fn advance(&mut self) -> Result<Option<Vec<u8>>> {
        if self.pages_visited == 0 && self.meta.root != NO_PAGE {
            self.descend(self.meta.root)?;
        }
        while let Some(level) = self.levels.last_mut() {
            match level.advance() {
                Some(Item::EndOfPage) => drop(self.levels.pop()),
                Some(Item::Child { page }) => self.descend(page)?,
                Some(Item::Record { key, value_start, value_size }) => {
                    self.value = self.file.span(value_start, value_size)?;
                    return Ok(Some(key));
                }
                None => {
                    let problem = format!("the page at {} is damaged, or holds named databases", level.start);
                    return Err(self.file.damaged(problem));
                }
            }
        }
        self.check_unchanged()?;
        Ok(None)
    }

    fn value(&mut self) -> Result<Vec<u8>> {
        let value = self.file.read(self.value.clone())?;
        self.check_unchanged()?;
        Ok(value)
    }
}
